"""What a runtime or driver call puts on the GPU, by its name."""

from __future__ import annotations

import re
from functools import cache

KERNEL, COPY, REPLAY = "kernel", "copy", "replay"  # the first two are also categories of GPU work
_KINDS = (
    (REPLAY, re.compile("GraphLaunch")),
    # cudaLaunchKernelExC, hipExtModuleLaunchKernel, urEnqueueKernelLaunch; not cudaLaunchHostFunc
    (KERNEL, re.compile("Launch(?:Cooperative)?Kernel(?!MultiDevice)|KernelLaunch")),
    (COPY, re.compile("Memcpy|Memset")),
)


@cache
def call_kind(name: str) -> str | None:
    """A KERNEL call runs exactly one kernel. A COPY call may run none, or several."""
    return next((kind for kind, pattern in _KINDS if pattern.search(name)), None)
