"""How fast each operator runs, beside the GPU's peaks. The figures are calculated, and are no hardware counters.

Shapes come from the trace, else from a reference trace, else from the config. A rate above the peak proves its source
wrong. If that is the config, every rate from it is withheld.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import TYPE_CHECKING, NamedTuple

from layertrack.analysis import operators as op
from layertrack.analysis.figures import Figures, Group, Kind
from layertrack.analysis.peaks import MEMORY_REACH, Peaks, published_peaks
from layertrack.analysis.work import Unknown, Work, Works
from layertrack.evidence.depth import Depth
from layertrack.evidence.model import Pass
from layertrack.evidence.names import Math, Sign, signs_of
from layertrack.evidence.step_names import StepName
from layertrack.trace.index import RowId, TraceIndex

if TYPE_CHECKING:
    from layertrack.evidence.config.widths import Widths

RATED = (op.QKV, op.ATTENTION, op.OUT, op.UP, op.DOWN, op.EXPERTS, op.SHARED_EXPERT)
RECORDED, LENT, CONFIG = "trace", "reference", "config"
COMPUTE, MEMORY = "compute", "memory"
_NEAR = 0.85  # of what the best kernels reach: GPUs of one maker differ by this much
# FLOPs for each byte. Below the first every GPU's tensor cores wait for memory, and above the second none do.
_SURELY_MEMORY, _SURELY_COMPUTE = 35, 2000
_NO_TOKENS = Unknown("no step annotation gives the number of tokens; capture with record_shapes=True")
_ABOVE_PEAK = Unknown("it would be above the GPU's peak, so the shapes or the peak are wrong, or a cache served it")
_WRONG_CONFIG = Unknown("the config does not fit this trace")


class Given(NamedTuple):
    """What the user says."""

    depths: Sequence[Depth] = ()  # the config's, the main one first
    is_stage: bool = False  # the trace may hold only some of the config's layers
    tensor_parallel: int | None = None
    peak_tflops: float | None = None
    peak_tb_per_s: float | None = None
    reads_shapes: bool = False


class Rate(NamedTuple):
    source: str
    tflops: float
    tb_per_s: float
    is_bound: bool  # tb_per_s is the most that it can be
    peak_share: float | None
    bound: str | None
    reached: float | None  # the share of what the best kernels reach

    @property
    def is_share_a_bound(self) -> bool:
        return self.is_bound and self.bound == MEMORY

    @property
    def is_near_limit(self) -> bool:
        return (self.reached or 0) >= _NEAR and not self.is_share_a_bound


class Operator(NamedTuple):
    name: str
    own_ns: int
    rate: Rate | Unknown | None  # None where the operator is neither a GEMM nor attention


class Misfit(NamedTuple):
    """What shows that the config is not this model's."""

    operator: str
    peak_share: float | None = None  # by the config
    widths: tuple[int, int] | None = None  # the recorded width of its input, and the config's


class Rates(NamedTuple):
    operators: list[dict[str, list[Operator]]]  # for each group, by the kind's letter
    peaks: dict[RowId, Peaks]
    misfit: Misfit | None


class _Sourced(NamedTuple):
    source: str
    work: Work


_Found = dict[str, _Sourced | Unknown]  # by operator


def rates_of(figures: Figures, index: TraceIndex, given: Given) -> Rates:
    finder = _Finder(figures, index, given)
    found = [(at, kind, finder.works(group, kind)) for at, group in enumerate(figures.groups) for kind in group.kinds]
    math = _main_math(works for *_, works in found)
    peaks = {gpu.pid: _with_given(published_peaks(index, gpu), given, math) for gpu in index.gpus}
    on_gpus = [(at, kind, works, peaks.get(figures.groups[at].first.pid)) for at, kind, works in found]
    too_fast = [one for _, kind, works, own in on_gpus if own for one in _too_fast(kind, works, own)]
    misfit = finder.misfit or max(too_fast, key=lambda one: one.peak_share or 0, default=None)
    operators: list[dict[str, list[Operator]]] = [{} for _ in figures.groups]
    for at, kind, works, own in on_gpus:
        operators[at][kind.letter] = list(_operators(kind, works, own, misfit)) if own else []
    return Rates(operators, peaks, misfit)


def _operators(kind: Kind, works: _Found, peaks: Peaks, misfit: Misfit | None) -> Iterator[Operator]:
    for name, own_ns in kind.typical.operators_ns().items():
        rate = _judged(works[name], _running_ns(kind, name), peaks, misfit) if name in works else None
        yield Operator(name, own_ns, rate)


class _Finder:
    def __init__(self, figures: Figures, index: TraceIndex, given: Given) -> None:
        self.figures, self.index, self.given = figures, index, given
        self.misfit: Misfit | None = None
        self.widths: Widths | None = None
        if given.depths:
            from layertrack.evidence.config.widths import widths_of

            self.widths = widths_of(given.depths[0].sections)

    def works(self, group: Group, kind: Kind) -> _Found:
        wanted = [name for name in kind.typical.operators_ns() if name in RATED]
        if not wanted:
            return {}
        by_config, missing = self._by_config(group, kind)
        found: _Found = {n: _Sourced(CONFIG, w) if isinstance(w, Work) else w for n, w in by_config.items()}
        if self.given.reads_shapes:
            found |= self._by_shapes(group, kind, by_config)
        if missing is _NO_TOKENS and any(isinstance(one, _Sourced) for one in found.values()):
            missing = Unknown("the recorded shapes do not settle its work")
        if any(one.sign is Sign.RECURRENCE for one in kind.typical.positions):
            found[op.ATTENTION] = Unknown("linear attention's work depends on its algorithm")
        return {name: found.get(name, missing) for name in wanted}

    def _by_shapes(self, group: Group, kind: Kind, by_config: Works) -> _Found:
        from layertrack.analysis.recorded_work import input_width, lent_work, recorded_work
        from layertrack.trace.input_dims import InputDims

        splitter, dims, found = self.figures.splitter, InputDims(self.index), dict[str, _Sourced | Unknown]()
        if splitter.reference and (tokens := self._tokens(group)):
            lent = lent_work(kind.typical, splitter, InputDims(splitter.reference), tokens)
            found |= {name: _Sourced(LENT, work) for name, work in lent.items()}
        found |= {name: _Sourced(RECORDED, work) for name, work in recorded_work(kind.typical, splitter, dims).items()}
        if self.widths and self._is_configured(group, kind):
            width = input_width(kind.typical, splitter, dims, op.QKV)
            if width and width != self.widths.hidden:
                self.misfit = Misfit(op.QKV, widths=(width, self.widths.hidden))
        # Where the config's formula misses the shapes that are known, it is not trusted for the rest of the layer.
        for name, stated in by_config.items():
            if isinstance(stated, Work) and isinstance(own := found.get(name), _Sourced) and _differ(stated, own.work):
                return dict.fromkeys(by_config, _WRONG_CONFIG) | found
        return found

    def _by_config(self, group: Group, kind: Kind) -> tuple[Works, Unknown]:
        """And why any other operator has no work."""
        may_have_shapes = "cpu_op" in self.index.categories and not self.given.reads_shapes
        hint = ", or --breakdown to read any recorded shapes" * may_have_shapes
        if not (tokens := self._tokens(group)):
            return {}, Unknown("--breakdown reads any recorded shapes") if hint else _NO_TOKENS
        if not self.given.depths:
            return {}, Unknown(f"the shapes are not known; pass --config{hint}")
        from layertrack.analysis.config_work import UNUSUAL, Load, config_work, shards_of

        if not (self.widths and self._is_configured(group, kind)):
            return {}, UNUSUAL
        steps = [name for row in kind.typical.middle if (name := self._step_name(row.guide.source))]
        context, attended = _mean([name.context for name in steps]), _mean([name.attended for name in steps])
        squares = _mean([name.prefill_squares for name in steps])
        if tokens == group.size.batch:  # one query for each request
            attended, squares = context, 0
        load = Load(tokens, context, attended, squares or 0)
        is_numbered = group.first.depth == self.given.depths[0].layers or min(group.layers) > 0
        is_full = is_numbered and self.widths.full_layers.issuperset(kind.layers)
        is_windowed = bool(self.widths.window and not is_full and (context or 0) > self.widths.window)
        shards = shards_of(kind.typical, self.index, self.given.tensor_parallel)
        if isinstance(shards, Unknown):
            return {}, shards
        return config_work(kind.typical, self.widths, load, shards, is_windowed=is_windowed), UNUSUAL

    def _is_configured(self, group: Group, kind: Kind) -> bool:
        """Whether this is the stack that the config's main section describes."""
        (main, *others), first = self.given.depths, group.first
        if first.method == "anchor" or not (first.depth == main.layers or self.given.is_stage):
            return False
        stacks = {one.first.stack for one in self.figures.groups if "draft" not in one.first.stack}
        if all(other.layers != first.depth for other in others) and (first.depth == main.layers or len(stacks) == 1):
            return True
        return any(Sign.CACHE in signs_of(name) for name in kind.typical.make_up.names)  # a tower keeps no cache

    def _step_name(self, found: Pass) -> StepName | None:
        step = self.figures.ledgers[found.pid].step_of_pass(found)
        return step.name if step else None

    def _tokens(self, group: Group) -> int | None:
        """A step's tokens are a pass's only if it is the step's one forward pass, and no draft's."""
        first = group.first
        if first.direction != "forward" or "draft" in first.stack or not group.is_only_pass:
            return None
        speculates = group.steps and any(stage.name in ("draft", "verify") for stage in group.steps.stages)
        return group.size.tokens or (group.size.batch if first.phase == "decode" and not speculates else None)


def _mean(sums: Sequence[int | None]) -> float | None:
    return None if None in sums or not sums else fmean(one or 0 for one in sums)


def _differ(stated: Work, recorded: Work) -> bool:
    """A graph pads the batch, so the recorded work may be somewhat more."""
    return not 0.98 <= sum(recorded.flops.values()) / sum(stated.flops.values()) <= 1.5


def _main_math(found: Iterator[_Found]) -> Math:
    flops = Counter[Math]()
    for one in (one for works in found for one in works.values() if isinstance(one, _Sourced)):
        flops.update(one.work.flops)
    return max(flops, key=flops.__getitem__, default=Math.BITS_16)


def _with_given(peaks: Peaks, given: Given, math: Math) -> Peaks:
    """--peak-tflops is for the number type in which most of the arithmetic is done."""
    tflops = {**peaks.tflops, math: given.peak_tflops} if given.peak_tflops else peaks.tflops
    return peaks._replace(tflops=tflops, tb_per_s=given.peak_tb_per_s or peaks.tb_per_s)


def _running_ns(kind: Kind, operator: str) -> int:
    """Own time leaves out what runs beside another stream's kernels, and would overstate the rate."""
    own = [one for one in kind.typical.positions if one.operator == operator]
    return max(sum(max(one.duration_ns - one.early_ns, one.own_ns) for one in own), 1)


def _too_fast(kind: Kind, works: _Found, peaks: Peaks) -> Iterator[Misfit]:
    """Even with its kernels' waits counted. Requests may share their context, so attention proves nothing."""
    for name, found in works.items():
        if isinstance(found, _Sourced) and found.source == CONFIG and name != op.ATTENTION:
            time_ns = sum(one.duration_ns for one in kind.typical.positions if one.operator == name)
            if (share := _surest_share(found.work, max(time_ns, 1), peaks)) > 1:
                yield Misfit(name, share)


def _shares(work: Work, time_ns: int, peaks: Peaks) -> tuple[float | None, float | None]:
    """Of the peak arithmetic, and of the peak bandwidth. A TFLOP/s is 1,000 FLOPs in a nanosecond."""
    has_peaks = peaks.tflops.keys() >= work.flops.keys()
    compute = sum(flops / peaks.tflops[math] for math, flops in work.flops.items()) if has_peaks else None
    memory = work.bytes / peaks.tb_per_s if peaks.tb_per_s else None
    return compute and compute / 1000 / time_ns, memory and memory / 1000 / time_ns


def _surest_share(work: Work, time_ns: int, peaks: Peaks) -> float:
    compute, memory = _shares(work, time_ns, peaks)
    return max(compute or 0, 0 if work.is_bound else memory or 0)


def _judged(found: _Sourced | Unknown, time_ns: int, peaks: Peaks, misfit: Misfit | None) -> Rate | Unknown:
    if isinstance(found, Unknown):
        return found
    source, work = found
    if misfit and source == CONFIG:
        return _WRONG_CONFIG
    if _surest_share(work, time_ns, peaks) > 1:
        return _ABOVE_PEAK
    flops, (compute, memory) = sum(work.flops.values()), _shares(work, time_ns, peaks)
    bound: str | None
    if compute and memory:
        bound = COMPUTE if compute > memory else MEMORY
    elif compute and flops > _SURELY_COMPUTE * work.bytes:
        bound = COMPUTE
    else:
        bound = MEMORY if memory and flops < _SURELY_MEMORY * work.bytes and Math.FP32 not in work.flops else None
    share = min(max(compute or 0, memory or 0), 1) if bound else None
    reached = max((compute or 0) / peaks.compute_reach, (memory or 0) / MEMORY_REACH) if bound else None
    tb_per_s = min(work.bytes / 1000 / time_ns, peaks.tb_per_s or float("inf"))
    return Rate(source, flops / 1000 / time_ns, tb_per_s, work.is_bound, share, bound, reached)
