"""Optional tools: a user's run skips what needs a missing one, and CI may not."""

import importlib.util
import os
import shutil

import pytest

# Debian's name first; other systems install the same browser under these.
OTHER_NAMES = {"chromium": ("chromium-browser", "google-chrome", "chrome")}


def require(name):
    """Return the path of the program on PATH, or else of the Python module, that has this name."""
    __tracebackhide__ = True
    for candidate in (name, *OTHER_NAMES.get(name, ())):
        if program := shutil.which(candidate):
            return program
    if module := importlib.util.find_spec(name):
        return module.origin
    if os.environ.get("CI") == "true":
        pytest.fail(f"{name} is not installed, and CI must run every test: install it in .ci/run", pytrace=False)
    pytest.skip(f"{name} is not installed", allow_module_level=True)
