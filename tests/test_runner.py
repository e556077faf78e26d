"""Which tests tests/run.py runs, and in how many processes."""

import configparser
import re
from pathlib import Path

from run import QUICK_TESTS, pytest_arguments


def test_the_default_is_parallel_and_leaves_out_every_marked_tier():
    settings = configparser.ConfigParser()
    settings.read(Path(__file__).with_name("pytest.ini"))
    markers = re.findall(r"^(\w+):", settings["pytest"]["markers"], re.M)
    assert f"not ({' or '.join(markers)})" == QUICK_TESTS
    assert {"-n", QUICK_TESTS} <= set(pytest_arguments(["-q"]))


def test_all_is_parallel_and_leaves_out_nothing():
    assert {"-n", "-m", "--all"} & set(pytest_arguments(["--all"])) == {"-n"}


def test_named_files_run_whole_and_without_workers():
    for named in ("tests/test_viewer.py", "tests/test_viewer.py::test_one[a]"):
        assert pytest_arguments(["-q", named]) == ["-q", named]
