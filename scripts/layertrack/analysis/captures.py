"""Which GPUs ran together. A folder also holds repeated captures, rewritten copies and merged files."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import inf
from typing import NamedTuple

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
CLOCK_SLACK_NS = 10**9  # hosts' clocks agree far better than this, and captures are further apart
ANOTHER_RUN_NS = 60 * 10**9  # one run's profilers start closer together
_LARGEST_WORLD = 10**6  # a larger number in a name or a header is no rank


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
    tag: str | None = None  # the words in its name that tell the rank: TP-0-DP-1
    # By pg_config: the ranks that are in every one of its groups, and whether all those groups are the same.
    companions: frozenset[int] | None = None
    has_one_group: bool = False

    @property
    def number(self) -> int | None:
        """Its rank in the world, or in its stage or replica where only the name tells."""
        numbers = (self.rank, self.coordinate("rank"), self.coordinate("tp"))
        return next((number for number in numbers if number is not None), None)

    def always_meets(self, other: Origin, *, trusts_names: bool) -> bool:
        """Whether the two take part in all of each other's collectives, if they are of one capture."""
        if self.companions is not None:
            return other.rank in self.companions
        is_one_replica = self.coordinate("tp") is not None and self.coordinate("dp") == other.coordinate("dp")
        return self.has_one_group or (trusts_names and is_one_replica)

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

    def is_near(self, other: Origin, *, trusts_names: bool) -> bool:
        """In time. Replicas do not wait for one another's profilers, so their captures need not overlap."""
        replicas = {self.coordinate("dp"), other.coordinate("dp")} - {None}
        return self.gap_ns(other) < (ANOTHER_RUN_NS if trusts_names and len(replicas) == 2 else CLOCK_SLACK_NS)

    def gap_ns(self, other: Origin) -> int:
        """Negative where the two overlap."""
        return max(self.start_ns, other.start_ns) - min(self.end_ns, other.end_ns)


def origin_of(index: TraceIndex, gpu: Gpu, *, is_alone: bool) -> Origin:
    """A merged file's header is one rank's, so it tells the rank only of a GPU that is alone in its file."""
    rank = _number(index.distributed, "rank") if is_alone else None
    world_size = _number(index.distributed, "world_size")
    name = _SUFFIX.sub("", index.path.name, 1)
    place: tuple[tuple[str, int], ...] = ()
    run = tag = None
    if merged := _IN_MERGED_PID.match(str(gpu.pid)):
        place, run, tag, rank = _coordinates(merged[0]), name, merged[0][1:-1], None
    elif match := _rank_match(name):
        named = _coordinates(match[0])
        if rank is None or named[0][0] != "rank" or named[0][1] == rank:  # lora_rank16 is no rank
            place, run, tag = named, name[: match.start()] + name[match.end() :], match[0]
    groups = _process_groups(index.distributed.get("pg_config"), world_size)
    companions = frozenset.intersection(*own) if (own := [group for group in groups if rank in group]) else None
    has_one_group = world_size == 2 or (len(groups) == 1 and len(min(groups)) == world_size)
    times_ns, where = (gpu.work[0].start_ns, gpu.work[-1].end_ns), (gpu.host_pid, gpu.device)
    return Origin(index.path.name, *times_ns, place, run, rank, world_size, *where, tag, companions, has_one_group)


def _process_groups(config: object, world_size: int | None) -> set[frozenset[int]]:
    """Those of several ranks. Some versions list no ranks for the group of all."""
    groups = set()
    for entry in config if isinstance(config, list) else []:
        ranks = entry.get("ranks") if isinstance(entry, dict) else None
        if isinstance(ranks, list) and all(type(rank) is int for rank in ranks):
            groups.add(frozenset(ranks or range(world_size or 0)))
    return {group for group in groups if len(group) > 1}


def rank_in_name(file_name: str) -> tuple[tuple[tuple[str, int], ...], str] | None:
    """What stays the same from run to run: the rank, and the words after it, such as DECODE."""
    name = _SUFFIX.sub("", file_name, 1)
    match = _rank_match(name)
    return (_coordinates(match[0]), re.sub(r"[\W\d_]", "", name[match.end() :])) if match else None


def _rank_match(name: str) -> re.Match[str] | None:
    """Engines append the rank to a job's name, and their own formats say more than a bare rank."""
    matches = list(_IN_FILE_NAME.finditer(name))
    return max(reversed(matches), key=lambda own: not own[0].lower().startswith("rank"), default=None)


def _number(section: Mapping[str, object], key: str) -> int | None:
    value = section.get(key)
    return value if type(value) is int and 0 <= value < _LARGEST_WORLD else None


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
        gap_ns, nearest = min(gaps_ns, default=(inf, 0))
        if gap_ns < inf:
            captures[nearest] += part
        else:
            captures.append(list(part))
    return [sorted(capture) for capture in captures]


def _are_distinct(origins: list[Origin]) -> bool:
    return not any(first.is_same_rank(second) for at, first in enumerate(origins) for second in origins[:at])


def _gap_ns(first: list[Origin], second: list[Origin]) -> float:
    """Endless where the two cannot be of one capture."""
    pairs = [(own, other) for own in first for other in second]
    sizes = {origin.world_size for origin in (*first, *second)} - {None}
    if len(sizes) > 1 or any(own.is_same_rank(other) for own, other in pairs):
        return inf
    return min((own.gap_ns(other) for own, other in pairs if own.is_near(other, trusts_names=True)), default=inf)


def exchanging(capture: Sequence[Origin]) -> list[list[int]]:
    """Positions. Pipeline stages run other layers. Replicas that each number their ranks from 0 share no collective."""
    groups = defaultdict(list)
    for world, members in enumerate(_worlds(capture)):
        for at in members:
            groups[world, capture[at].coordinate("pp")].append(at)
    return list(groups.values())


def _worlds(capture: Sequence[Origin]) -> list[list[int]]:
    numbers = {(origin.rank, origin.coordinate("dp")) for origin in capture if origin.rank is not None}
    are_apart = len(numbers) > len({rank for rank, _ in numbers})
    worlds = defaultdict(list)
    for at, origin in enumerate(capture):
        worlds[origin.coordinate("dp") if are_apart else None].append(at)
    return list(worlds.values())


class Missing(NamedTuple):
    ranks: list[int]
    world_size: int | None  # None where only a gap in the names' numbers shows it
    replica: int | None  # where each has a world of its own


def missing_from(capture: Sequence[Origin]) -> list[Missing]:
    worlds, missing = _worlds(capture), []
    for own in ([capture[at] for at in members] for members in worlds):
        numbers, world_size = {origin.number for origin in own}, own[0].world_size
        if any(origin.rank is None for origin in own) and len(own) >= (world_size or _LARGEST_WORLD):
            continue  # the names number them within their stages or replicas
        known = {number for number in numbers if number is not None and number < _LARGEST_WORLD}
        # Without a world size, a lone rank16 says nothing of ranks 0 to 15.
        size = world_size or (max(known) + 1 if len(known) > 1 else 0)
        if known == numbers and (lacking := [number for number in range(size) if number not in known]):
            missing.append(Missing(lacking, world_size, own[0].coordinate("dp") if len(worlds) > 1 else None))
    return missing
