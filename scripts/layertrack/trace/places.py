"""Where in an event's text a move to another row must cut, and what it inserts there."""

from __future__ import annotations

import json
import re
from functools import cache
from typing import NamedTuple

from layertrack.trace.mend import skip_space

PROVENANCE = "_compact_gpu_track"
_INSERTS = (
    _TID := "{tid}",
    _TID_AND_ARGS := '{tid},"args":{{{arg}}}',
    _FLOW_TID_AND_ARGS := '{tid},"args":{{{flow_arg}}}',
    _FIRST_ARG := "{arg},",
    _ONLY_ARG := "{{{arg}}}",
    _NEW_TID := ',"tid":{tid}',
    _NEW_ARGS := ',"args":{{{arg}}}',
)
_TID_MEMBER = re.compile(rb'"tid"\s*:\s*("(?:[^"\\]|\\.)*"|[-+.\w]+)')
_ARGS_OPEN = re.compile(rb'"args"\s*:\s*\{(?=\s*")')
_INNER_OBJECT = re.compile(rb'\{\s*"')  # a brace alone may be in a name: {lambda()#1}
_decoder = json.JSONDecoder()
Cut = tuple[int, int, str]  # a start and an end within the event, and which insert goes there
Inserts = dict[str, bytes]


class Place(NamedTuple):
    """Events of one size and layout share one."""

    size: int
    cuts: tuple[Cut, ...] = ()  # none where only `cuts_in` can tell
    flow_at: int = 0  # where the size and the cuts also cover a flow that follows the event: its start
    has_flow_at_end: bool = False  # some flow binds to the slice at the very time that it ends


def inserts_for(tid: int, origin_json: str, flow_origin_json: str) -> Inserts:
    args = {"arg": f'"{PROVENANCE}":{origin_json}', "flow_arg": f'"{PROVENANCE}":{flow_origin_json}'}
    return {form: form.format(tid=tid, **args).encode() for form in _INSERTS}


@cache
def place_of_size(size: int) -> Place:
    return Place(size)


@cache
def usual_place(size: int, tid_start: int, tid_end: int, first_arg: int | None = None) -> Place:
    """For an event with a tid, and with either no args or some."""
    if first_arg is None:
        return Place(size, ((tid_start, tid_end, _TID_AND_ARGS),))
    return Place(size, tuple(sorted([(tid_start, tid_end, _TID), (first_arg, first_arg, _FIRST_ARG)])))


@cache
def place_with_flow(size: int, tid_at: int, tid_size: int, first_arg: int, flow_at: int, flow_tid_at: int) -> Place:
    own_cuts = usual_place(size, tid_at, tid_at + tid_size, first_arg).cuts
    return Place(size, (*own_cuts, (flow_tid_at, flow_tid_at + tid_size, _FLOW_TID_AND_ARGS)), flow_at)


def cuts_in(event: bytes) -> tuple[Cut, ...]:
    """Raises ValueError, IndexError or TypeError if these bytes are no event."""
    tid = _TID_MEMBER.search(event)
    # With an escape, a key may not be what it looks like.
    if tid and event.find(b'"tid"', tid.end()) < 0 and b"\\" not in event:
        args_key = event.find(b'"args"')
        if args_key < 0 and not _INNER_OBJECT.search(event, 1, tid.end()):
            return usual_place(len(event), *tid.span(1)).cuts
        args = args_key >= 0 and _ARGS_OPEN.match(event, args_key)
        # With no object opened before it, this "args" is the event's own, and not one inside some value.
        if args and tid.end() <= args_key and not _INNER_OBJECT.search(event, 1, args_key + 1):
            return usual_place(len(event), *tid.span(1), args.end()).cuts
    return _unusual_cuts(event.decode("latin-1"))


def _unusual_cuts(event: str) -> tuple[Cut, ...]:
    """Any key order, null or empty args, and events that an earlier compaction moved."""
    members = _member_spans(event)
    close = len(event) - 1
    cuts = [(*members["tid"], _TID) if "tid" in members else (close, close, _NEW_TID)]
    if "args" not in members:
        cuts.append((close, close, _NEW_ARGS))
    else:
        start, end = members["args"]
        args = _decoder.raw_decode(event, start)[0]
        if args is None or args == {}:
            cuts.append((start, end, _ONLY_ARG))
        elif isinstance(args, dict) and PROVENANCE not in args:  # the first move holds the true origin
            cuts.append((start + 1, start + 1, _FIRST_ARG))
    return tuple(sorted(cuts, key=lambda cut: cut[0]))


def _member_spans(event: str) -> dict[str, tuple[int, int]]:
    spans, at = {}, 0
    while event[at] != "}":
        key, at = _decoder.raw_decode(event, skip_space(event, at + 1))
        start = skip_space(event, skip_space(event, at) + 1)
        end = _decoder.raw_decode(event, start)[1]
        spans[key] = start, end
        at = skip_space(event, end)
    return spans
