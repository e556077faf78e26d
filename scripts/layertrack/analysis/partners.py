"""Find each cohort of steps its partner in the other run.

Where both runs tell their sizes, equal ones go together. Where they do not, the times of the kernels that both run
must tell which steps are which. A phase with no like pair keeps its nearest unlike one, so that its figures follow.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import product
from math import log
from statistics import fmean
from typing import NamedTuple

from layertrack.analysis.workload import LIKE_CONTEXT, Cohort, Load
from layertrack.trace.index import RowId

_MOST_TRIED = 16  # cohorts of a GPU, the longest first, that may take a partner of another or no stated size
_LIKE_KERNELS = 0.5  # of two cohorts' kernel names
# One change moves most kernels of long and short steps by about the same factor. More than that may be another size.
_ONE_FACTOR, _SAME_SCALE, _NEAR_SCALE = log(1.25), log(1.07), log(1.5)
_ENOUGH_STEPS = 3
_TAKES_IN_REQUESTS = ("prefill", "mixed")  # the batch of such a step says nothing of its length


class Difference(NamedTuple):
    what: str  # a field of Load, or context, weights or size; the last says that nothing tells
    base: object = None
    new: object = None


class Partners(NamedTuple):
    base: Cohort
    new: Cohort
    differences: list[Difference]  # none for like work

    @property
    def is_sized(self) -> bool:
        """Both runs tell the size of this work, and in the same terms."""
        base, new = self.base.load, self.new.load
        is_stated = base.batch and new.batch and base.phase not in _TAKES_IN_REQUESTS
        return bool(is_stated or (base.tokens and new.tokens) or (base.rows and new.rows))


def partners(base: list[Cohort], new: list[Cohort]) -> tuple[list[Partners], list[Cohort]]:
    """The pairs, and the cohorts that are in none."""
    pids = _partner_pids(base, new)
    gpus: defaultdict[RowId | None, tuple[list[Cohort], list[Cohort]]] = defaultdict(lambda: ([], []))
    for side, cohorts in enumerate((base, new)):
        for cohort in cohorts:
            gpus[cohort.ledger.pid if side else pids.get(cohort.ledger.pid)][side].append(cohort)
    pairs = [pair for sides in gpus.values() for pair in _on_one_gpu(*sides)]
    taken = {id(cohort) for pair in pairs for cohort in pair[:2]}
    return list(map(_with_like_contexts, pairs)), [cohort for cohort in (*base, *new) if id(cohort) not in taken]


def _partner_pids(base: list[Cohort], new: list[Cohort]) -> dict[RowId, RowId]:
    """A GPU goes with its namesake, and the rest in order."""
    own, other = ({cohort.ledger.pid for cohort in cohorts} for cohorts in (base, new))
    rest = zip(sorted(own - other, key=str), sorted(other - own, key=str), strict=False)
    return {pid: pid for pid in own & other} | dict(rest)


def _on_one_gpu(base: list[Cohort], new: list[Cohort]) -> list[Partners]:
    by_size = defaultdict(list)
    for cohort in base:
        by_size[cohort.load].append(cohort)
    equal = [_pair(own, cohort) for cohort in new for own in by_size[cohort.load][:_MOST_TRIED]]
    tried = [_pair(*cohorts) for cohorts in product(base[:_MOST_TRIED], new[:_MOST_TRIED]) if _run_one_stack(*cohorts)]
    taken: set[int] = set()
    sized = [pair for pair in (*equal, *tried) if pair.is_sized and not pair.differences and _run_one_stack(*pair[:2])]
    found = list(_free(sorted(sized, key=_most_steps), taken))
    unsized = [pair for pair in tried if not (pair.is_sized or pair.differences)]
    phases = dict.fromkeys(pair.new.load.phase for pair in unsized)
    for phase in sorted(phases, key=_TAKES_IN_REQUESTS.__contains__):
        # Beside better pairs, prompts of unknown length must not decide the verdict.
        if not (found and phase in _TAKES_IN_REQUESTS):
            own = (pair for pair in unsized if pair.new.load.phase == phase and _is_free(pair, taken))
            found += _by_scale([pair for pair in own if not found or pair.base.load.phase == phase], taken)
    for pair in sorted(tried, key=lambda pair: (_differs_in(pair, "phase"), len(pair.differences), _most_time(pair))):
        is_new = not any(one.new.load.phase == pair.new.load.phase for one in found)
        if not found or (is_new and pair.new.load.phase and pair.base.load.phase == pair.new.load.phase):
            found += _free([pair._replace(differences=pair.differences or [Difference("size")])], taken)
    return found


def _pair(base: Cohort, new: Cohort) -> Partners:
    found = [
        Difference(what, before, after)
        for what, before, after in zip(Load._fields, base.load, new.load, strict=True)
        if before != after and None not in (before, after)
    ]
    if found and found[0].what == "phase":
        return Partners(base, new, found[:1])  # all else follows from that
    if base.weights and new.weights and base.weights.isdisjoint(new.weights):
        found.append(Difference("weights", *("{} x {}".format(*max(own.weights)) for own in (base, new))))
    first, second = base.contexts, new.contexts
    if first and second and max(first[0], second[0]) > LIKE_CONTEXT * min(first[-1], second[-1]):
        found.append(Difference("context", base.context, new.context))
    return Partners(base, new, found)


def _run_one_stack(base: Cohort, new: Cohort) -> bool:
    """A text encoder's steps are no partner for a denoiser's."""
    first, second = ({found.depth for found in cohort.samples[0].passes} for cohort in (base, new))
    return not (first and second and first.isdisjoint(second))


def _differs_in(pair: Partners, what: str) -> bool:
    return any(difference.what == what for difference in pair.differences)


def _most_time(pair: Partners) -> int:
    return -min(pair.base.time_ns, pair.new.time_ns)


def _most_steps(pair: Partners) -> tuple[int, int]:
    return -min(len(pair.base.samples), len(pair.new.samples)), _most_time(pair)


def _is_free(pair: Partners, taken: set[int]) -> bool:
    return taken.isdisjoint(map(id, pair[:2]))


def _free(pairs: Iterable[Partners], taken: set[int]) -> Iterator[Partners]:
    for pair in pairs:
        if _is_free(pair, taken):
            taken.update(map(id, pair[:2]))
            yield pair


def _by_scale(pairs: list[Partners], taken: set[int]) -> list[Partners]:
    """Long steps with long and short with short, however many there are of each.

    before  1, 10    after  1.3, 13   both pairs: all took 1.3 times as long
    before  1, 10    after  10, 40    only 10 with 10
    """
    times_ns = {id(cohort): _kernel_times_ns(cohort) for pair in pairs for cohort in pair[:2]}
    shared = [_shared(times_ns[id(pair.base)], times_ns[id(pair.new)]) for pair in pairs]
    pairs = [pair for pair, share in zip(pairs, shared, strict=True) if share >= _LIKE_KERNELS] or pairs
    scales = {(id(base), id(new)): _scale(times_ns[id(base)], times_ns[id(new)]) for base, new, _ in pairs}
    if not scales:
        return []
    base_ids, new_ids = (sorted(set(side), key=lambda at: times_ns[at].total()) for side in zip(*scales, strict=True))
    in_order = [scales[key] for key in zip(base_ids, new_ids, strict=False) if key in scales]
    is_one_factor = len(base_ids) == len(new_ids) == len(in_order) and max(in_order) - min(in_order) <= _ONE_FACTOR
    usual = min(in_order if is_one_factor else scales.values(), key=abs)
    if not is_one_factor and abs(usual) > _NEAR_SCALE:
        return []  # steps of several sizes, and none near another's
    distances = [(abs(scales[id(pair.base), id(pair.new)] - usual), at) for at, pair in enumerate(pairs)]
    return list(_free((pairs[at] for distance, at in sorted(distances) if distance <= _SAME_SCALE), taken))


def _kernel_times_ns(cohort: Cohort) -> Counter[str]:
    """In one pass of the main stack, or with no guides in one step."""
    times_ns = Counter[str]()
    for kind in cohort.main.kinds if cohort.main else ():
        for position in kind.typical.positions:
            times_ns[position.name] += position.own_ns * len(kind.layers)
    if not times_ns:
        for entry in cohort.ledger.entries(cohort.ledger.span_of(cohort.samples[0].step)):
            times_ns[entry.event.name] += entry.own_ns
    return +times_ns


def _shared(first: Counter[str], second: Counter[str]) -> float:
    return len(first.keys() & second.keys()) / (len(first.keys() | second.keys()) or 1)


def _scale(first_ns: Counter[str], second_ns: Counter[str]) -> float:
    """The logarithm of the factor by which most kernels differ. Another size moves most of them, and a change few."""
    if _shared(first_ns, second_ns) < _LIKE_KERNELS:
        return log((second_ns.total() or 1) / (first_ns.total() or 1))
    ratios = sorted(log(second_ns[name] / first_ns[name]) for name in first_ns.keys() & second_ns.keys())
    return fmean(ratios[len(ratios) // 4 : len(ratios) - len(ratios) // 4])


def _with_like_contexts(pair: Partners) -> Partners:
    """Only the steps at contexts that the other run has too; if those are too few, also the nearest others."""
    first, second = pair.base.contexts, pair.new.contexts
    if pair.differences or not (first and second):
        return pair
    low, high = max(first[0], second[0]), min(first[-1], second[-1])
    for slack in (1, LIKE_CONTEXT):
        base, new = (
            cohort._replace(samples=[s for s in cohort.samples if low <= (s.context or 0) * slack <= high * slack**2])
            for cohort in pair[:2]
        )
        if min(len(base.samples), len(new.samples)) >= _ENOUGH_STEPS:
            break
    return Partners(base, new, []) if base.samples and new.samples else pair
