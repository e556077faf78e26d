"""Which GPUs ran together. A folder also holds repeated captures, rewritten copies and merged files."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from layertrack.trace.index import Gpu, RowId, TraceIndex

# Only the engines' own formats count: in bench_tp4.json and bench_tp8.json the numbers are sizes, not ranks.
# 1767225600.1-TP-0-DP-1-PP-2-DECODE.trace.json.gz; dp0_pp0_tp0_dcp0_ep0_rank0.1767225600.pt.trace.json.gz; rank-3.json
_IN_FILE_NAME = re.compile(
    r"(?<![A-Za-z])TP-\d+(?:-[A-Z]{2,3}-\d+)*|dp\d+_pp\d+_tp\d+(?:_[a-z]+\d+)*|(?i:(?<![a-z])rank[-_]?\d+)"
)
# [TP00-DP01] 0
_IN_MERGED_PID = re.compile(r"^\[[A-Z]+\d+(?:-[A-Z]+\d+)*\]")
_COORDINATE = re.compile(r"([a-z]+)[-_]?(\d{1,9})")
_SUFFIX = re.compile(r"(?i)(?:\.pt)?(?:\.trace)?(?:\.json)?(?:\.gz)?$")
_CLOCK_SLACK_NS = 10**9  # hosts' clocks agree far better than this, and captures are further apart


@dataclass(frozen=True)
class Origin:
    """What a trace says of where and when one GPU's work ran."""

    file: str
    start_ns: int
    end_ns: int
    place: tuple[tuple[str, int], ...] = ()  # by its name: (("tp", 0), ("dp", 1))
    run: str | None = None  # the rest of that name, which the ranks of one capture may share
    rank: int | None = None  # by distributedInfo
    world_size: int | None = None
    process: RowId | None = None
    device: RowId = 0

    def coordinate(self, axis: str) -> int | None:
        return dict(self.place).get(axis)

    def is_same_rank(self, other: Origin) -> bool:
        """By the best sign that both have."""
        if self.file == other.file:
            return False
        if shared := [number == other.coordinate(axis) for axis, number in self.place if axis in dict(other.place)]:
            return all(shared)
        if self.rank is not None and other.rank is not None:
            return self.rank == other.rank
        is_named_alike = bool(self.place) == bool(other.place)
        return self.device == other.device and (self.process == other.process or not is_named_alike)

    def gap_ns(self, other: Origin) -> int:
        """Negative where the two overlap."""
        return max(self.start_ns, other.start_ns) - min(self.end_ns, other.end_ns)


def origin_of(index: TraceIndex, gpu: Gpu) -> Origin:
    start_ns, end_ns = gpu.work[0].start_ns, gpu.work[-1].end_ns
    stated = index.layout.metadata.get("distributedInfo")
    rank, world_size = (_number(stated, key) for key in ("rank", "world_size"))
    name = _SUFFIX.sub("", index.path.name, 1)
    place: tuple[tuple[str, int], ...] = ()
    run = None
    if merged := _IN_MERGED_PID.match(str(gpu.pid)):
        place, run, rank = _coordinates(merged[0]), name, None  # the header is one rank's
    elif match := _rank_match(name):
        named = _coordinates(match[0])
        if rank is None or named[0][0] != "rank" or named[0][1] == rank:  # lora_rank16 is no rank
            place, run = named, name[: match.start()] + name[match.end() :]
    return Origin(index.path.name, start_ns, end_ns, place, run, rank, world_size, gpu.host_pid, gpu.device)


def rank_in_name(file_name: str) -> tuple[tuple[tuple[str, int], ...], str] | None:
    """What stays the same from run to run: the rank, and the words after it, such as DECODE."""
    name = _SUFFIX.sub("", file_name, 1)
    match = _rank_match(name)
    return (_coordinates(match[0]), re.sub(r"[\W\d_]", "", name[match.end() :])) if match else None


def _rank_match(name: str) -> re.Match[str] | None:
    """Engines append the rank to a job's name, and their own formats say more than a bare rank."""
    matches = list(_IN_FILE_NAME.finditer(name))
    return max(reversed(matches), key=lambda own: not own[0].lower().startswith("rank"), default=None)


def _number(section: object, key: str) -> int | None:
    value = section.get(key) if isinstance(section, dict) else None
    return value if type(value) is int else None


def _coordinates(text: str) -> tuple[tuple[str, int], ...]:
    return tuple((axis, int(number)) for axis, number in _COORDINATE.findall(text.lower()))


def copies_among(origins: Sequence[Origin]) -> dict[int, int]:
    """For each copy's position, that of its original. A name that says which rank it is wins."""
    originals: defaultdict[tuple[int, int], list[int]] = defaultdict(list)
    copies = {}
    for at in sorted(range(len(origins)), key=lambda at: (not origins[at].place, len(origins[at].run or ""))):
        origin = origins[at]
        same_times = originals[origin.start_ns, origin.end_ns]
        original = next((other for other in same_times if origin.is_same_rank(origins[other])), None)
        if original is None:
            same_times.append(at)
        else:
            copies[at] = original
    return copies


def captures_among(origins: Sequence[Origin]) -> list[list[int]]:
    """Positions, by capture. Ranks belong together if their names differ only in the rank, or they ran at one time."""
    by_name: defaultdict[object, list[int]] = defaultdict(list)
    for at, origin in enumerate(origins):
        by_name[at if origin.run is None else (origin.run, origin.world_size)].append(at)
    # Where one name holds a rank twice, it stands for more than one capture, and only time can tell.
    parts = [
        part
        for named in by_name.values()
        for part in ([named] if _are_distinct([origins[at] for at in named]) else [[at] for at in named])
    ]
    captures: list[list[int]] = []
    for part in sorted(parts, key=lambda part: origins[part[0]].start_ns):
        own = [origins[at] for at in part]
        gaps_ns = [(_gap_ns(own, [origins[at] for at in capture]), n) for n, capture in enumerate(captures)]
        gap_ns, nearest = min(gaps_ns, default=(_CLOCK_SLACK_NS, 0))
        if gap_ns < _CLOCK_SLACK_NS:
            captures[nearest] += part
        else:
            captures.append(list(part))
    return [sorted(group) for capture in captures for group in _exchanging(capture, origins)]


def _are_distinct(origins: list[Origin]) -> bool:
    return not any(first.is_same_rank(second) for at, first in enumerate(origins) for second in origins[:at])


def _gap_ns(first: list[Origin], second: list[Origin]) -> int:
    """As good as endless where the two cannot be of one capture."""
    pairs = [(own, other) for own in first for other in second]
    sizes = {origin.world_size for origin in (*first, *second)} - {None}
    if len(sizes) > 1 or any(own.is_same_rank(other) for own, other in pairs):
        return _CLOCK_SLACK_NS
    return min(own.gap_ns(other) for own, other in pairs)


def _exchanging(capture: list[int], origins: Sequence[Origin]) -> list[list[int]]:
    """Pipeline stages run other layers. Replicas that each number their ranks from 0 share no collective."""
    replicas = {origins[at].coordinate("dp") for at in capture if origins[at].rank == 0}
    groups = defaultdict(list)
    for at in capture:
        groups[origins[at].coordinate("pp"), origins[at].coordinate("dp") if len(replicas) > 1 else None].append(at)
    return list(groups.values())
