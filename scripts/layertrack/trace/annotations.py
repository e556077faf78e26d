"""Read what a kernel's own args say about it."""

from __future__ import annotations

import re
import sys
from typing import Any

from layertrack.trace.index import GpuEvent

# layers.0.attention.wq
_MODULE_PATH = re.compile(r"(?:[\w\[\]']+\.)*[A-Za-z_]\w*\.\d+(?:\.\w+)*")
_MAY_HOLD_A_PATH = re.compile("(?i)module|fqn|layer|annotation|scope|^name$")


class AnnotationReader:
    def __init__(self) -> None:
        self.plain_keys: set[str] = set()  # args that have only these keys need no reading

    def read(self, event: GpuEvent, args: dict[str, Any]) -> None:
        for key in sorted(args.keys() - self.plain_keys):
            value = args[key]
            if not _MAY_HOLD_A_PATH.search(key):
                self.plain_keys.add(key)
            elif (
                not event.module_path and isinstance(value, str) and len(value) < 500 and _MODULE_PATH.fullmatch(value)
            ):
                event.module_path = sys.intern(value)
