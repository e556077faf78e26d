"""Read the module path that PyTorch's graph annotations put in a kernel's args.

"name": "layers.3.attention.wq"                     a text
"module_fqn": "layers.3", "layer_idx": 3            a dictionary, key by key
"annotation": "[{\\"name\\": \\"layers.3\\"}]"          the CUPTI monitor's JSON text
"name": "layers.3.mlp.up + layers.3.mlp.act"        a fused kernel
"""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any

from layertrack.trace.index import GpuEvent

PATH_JOINER = " + "
# layers.0.attention.wq, L['self'].blocks[3], layer_3, Layer 3
_PATH = re.compile(r"(?i)(?:layers?|blocks?|(?<![^\W_])h)[._ /#:\[-]?\d{1,5}(?![^\W_])")
_MAY_HOLD_A_PATH = re.compile("(?i)module|fqn|layer|block_|annotation|scope|^(?:name|str|path|label|tag|region|op)$")
# Not paths, whatever they hold: "kernel": "triton_layer_3_norm"
_NAMES_CODE = re.compile("(?i)^_|kernel|file|hash|group")
_HOLDS_THE_NUMBER = re.compile("(?i)layer|(?:layer|block)_?(?:id|idx|index|num|number)")
_LONGEST_TEXT = 10_000
_DEEPEST_NESTING = 4


class AnnotationReader:
    def __init__(self) -> None:
        self.plain_keys: set[str] = set()  # args that have only these keys need no reading
        self._path_keys: set[str] = set()

    def read(self, event: GpuEvent, args: dict[str, Any]) -> None:
        for key in sorted(args.keys() - self.plain_keys):
            value = args[key]
            path = _path_in_text(key, value) if isinstance(value, str) else _joined(_paths(key, value, 0))
            if path:
                event.module_path = event.module_path or path
                self._path_keys.add(key)
            elif key not in self._path_keys and not _MAY_HOLD_A_PATH.search(key):
                self.plain_keys.add(key)


@lru_cache(maxsize=1 << 14)
def _path_in_text(key: str, text: str) -> str:
    return _joined(_paths(key, text, 0))


def _joined(paths: Iterator[str]) -> str:
    return sys.intern(PATH_JOINER.join(paths))


def _paths(key: str, value: object, nesting: int) -> Iterator[str]:
    if nesting > _DEEPEST_NESTING or _NAMES_CODE.search(key):
        return
    if isinstance(value, dict):
        for inner_key, inner in value.items():
            yield from _paths(inner_key, inner, nesting + 1)
    elif isinstance(value, list):
        for inner in value:
            yield from _paths(key, inner, nesting + 1)
    elif _HOLDS_THE_NUMBER.fullmatch(key) and str(value).isdecimal():
        yield f"layers.{value}"
    elif isinstance(value, str) and len(value) < _LONGEST_TEXT:
        if value.startswith(("[", "{", '"')):
            with suppress(ValueError, RecursionError):
                yield from _paths(key, json.loads(value), nesting + 1)
                return
        if _PATH.search(value):
            yield value
