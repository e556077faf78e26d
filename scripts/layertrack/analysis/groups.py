"""Pool only like passes: by phase, by the size in the step annotation, and without one by kernels and time."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from statistics import median
from typing import NamedTuple, TypeVar

from layertrack.analysis.measure import Passes
from layertrack.evidence.host import Spans
from layertrack.evidence.model import Pass
from layertrack.evidence.step_names import StepName, read_step_name
from layertrack.trace.index import Row, RowId, TraceIndex

Item = TypeVar("Item")
_UNLIKE_KERNELS_SHARE = 0.1  # of a pass's time, in kernels that the other pass lacks
_UNLIKE_NEIGHBOUR = 1.2  # passes of one size differ by a few percent; the next size up differs by more
_UNLIKE_ENDS = 1.5  # where sizes creep up, a group still spans no more than this
_MOST_TRIED = 16  # keeps the search linear where every pass has kernels of its own


class Size(NamedTuple):
    batch: int | None = None
    tokens: int | None = None

    @classmethod
    def of(cls, name: StepName | None) -> Size:
        return cls(name.batch, name.tokens) if name else cls()

    def settles(self, phase: str) -> bool:
        """Whether work of this size and phase is alike. A prefill's batch says nothing of its tokens."""
        return bool(self.tokens or (self.batch and phase == "decode"))


class Sizes:
    """The size of the step in which a pass was launched."""

    def __init__(self, index: TraceIndex) -> None:
        self._on_host: dict[Row, Spans[Size]] = {
            row: Spans((s.start_ns, s.end_ns, size) for s in thread.scopes if (size := _size_in(s.name)))
            for row, thread in index.threads.items()
        }
        self._on_gpu: dict[RowId, Spans[Size]] = {
            gpu.pid: Spans((e.start_ns, e.end_ns, size) for e in gpu.others if (size := _size_in(e.name)))
            for gpu in index.gpus
        }

    def of(self, found: Pass) -> Size:
        found = found.forward or found
        layer = found.layers[len(found.layers) // 2]
        if found.host_thread:
            return self._on_host[found.host_thread].at(layer.start_ns) or Size()
        launch = next((event.launch for event in layer.work if event.launch), None)
        on_host = self._on_host[launch.thread].at(launch.start_ns) if launch else None
        return on_host or self._on_gpu[found.pid].at(layer.start_ns) or Size()


def _size_in(annotation: str) -> Size | None:
    name = read_step_name(annotation)
    return Size.of(name) if name and name.batch is not None else None


def like_passes(passes: Passes, sizes: Sizes) -> Iterator[tuple[Size, list[Pass]]]:
    """`passes` are those of one row of guides."""
    stated: defaultdict[tuple[str, str, Size], list[Pass]] = defaultdict(list)
    for found in passes:
        stated[found.phase, found.method, sizes.of(found)].append(found)
    for (phase, _, size), alike in stated.items():
        if len(alike) == 1 or size.settles(phase):
            yield size, alike
        else:
            yield from ((size, group) for same in _by_kernels(alike, passes) for group in _by_time(same, passes))


def _by_kernels(alike: list[Pass], passes: Passes) -> list[list[Pass]]:
    same_names: defaultdict[frozenset[str], list[Pass]] = defaultdict(list)
    for found in alike:
        make_ups = {row.make_up for row in passes[found]}
        same_names[frozenset(name for make_up in make_ups for name in make_up.kernel_counts)].append(found)
    if len(same_names) == 1:
        return [alike]
    groups: list[tuple[Counter[str], list[Pass]]] = []
    for members in sorted(same_names.values(), key=len, reverse=True):
        times_ns = Counter[str]()
        for row in passes[members[0]]:
            times_ns.update(row.own_by_name_ns())
        like = (group for other_ns, group in groups[:_MOST_TRIED] if _have_like_kernels(times_ns, other_ns))
        if group := next(like, None):
            group += members
        else:
            groups.append((times_ns, members))
    return [group for _, group in groups]


def _have_like_kernels(first_ns: Counter[str], second_ns: Counter[str]) -> bool:
    return all(
        sum(own[name] for name in own.keys() - other.keys()) <= _UNLIKE_KERNELS_SHARE * own.total()
        for own, other in ((first_ns, second_ns), (second_ns, first_ns))
    )


def _by_time(alike: list[Pass], passes: Passes) -> list[list[Pass]]:
    """By the middle layer's compute time, which neither a stall nor one slow layer moves."""
    groups = by_time({found: median(row.compute_ns() for row in passes[found]) for found in alike})
    return [sorted(group, key=lambda found: found.index) for group in groups]


def by_time(times_ns: Mapping[Item, float]) -> list[list[Item]]:
    """The groups, and the items of each, from the shortest to the longest."""
    groups: list[list[Item]] = []
    for item in sorted(times_ns, key=times_ns.__getitem__):
        last = groups[-1] if groups else []
        if last and times_ns[item] <= min(_UNLIKE_NEIGHBOUR * times_ns[last[-1]], _UNLIKE_ENDS * times_ns[last[0]]):
            last.append(item)
        else:
            groups.append([item])
    return groups
