"""Layers that a checkpointed model runs a second time, under autograd."""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cache

from layertrack.evidence.forward import Forward, Origin, Owner, Span, nodes_between
from layertrack.evidence.host import HostThread, Spans, launches_between, outermost
from layertrack.evidence.scopes.numbered import identity, layer_number
from layertrack.trace.index import AutogradOp, Row

_SAME_SHARE = 0.75  # of the recomputed kernels; the layer's inferred edges may be a kernel or two off


def by_scopes(
    thread: HostThread,
    forwards: list[Forward],
    origins: Mapping[AutogradOp, Origin],
    first_run: Mapping[Row, Spans[Owner]],
) -> list[Span]:
    """The forward pass's scopes come again. `forwards` are in order of start."""
    places: defaultdict[str, list[Span]] = defaultdict(list)
    for forward in forwards:
        users = Counter(name for names in forward.scope_names for name in set(names))
        for span, names in zip(forward.spans, forward.scope_names, strict=False):
            for name in set(names):
                if users[name] == 1:  # a module that several layers share tells nothing
                    places[name].append(span)

    @cache
    def forward_calls_ns() -> defaultdict[str, list[int]]:
        calls = (call for host in {forward.host for forward in forwards} for call in host.forward_scopes)
        starts_ns = defaultdict(list)
        for call in sorted(calls, key=lambda call: call.start_ns):
            starts_ns[_name_of(call.name)].append(call.start_ns)
        return starts_ns

    spans: list[Span] = []
    for scope in outermost(s for s in thread.scopes if _name_of(s.name) in places and thread.backward.at(s.start_ns)):
        candidates, op = places[_name_of(scope.name)], thread.backward.at(scope.start_ns)
        origin = origins.get(op) if op else None
        owner = first_run[origin.thread].at(origin.time_ns) if origin and origin.thread in first_run else None
        if owner:
            match = [span for span in candidates if span.owner.forward is owner.forward]
        elif origin:  # a checkpoint's own operator starts just before the layer's scope
            after = bisect_right(candidates, origin.time_ns, key=lambda span: span.end_ns)
            match = [span for span in candidates[after : after + 1] if span.start_ns < scope.start_ns]
        else:
            latest = [span for span in candidates if span.start_ns < scope.start_ns][-1:]
            # A later forward pass may have been left out, and then this is its recomputation.
            calls_ns = forward_calls_ns()[_name_of(scope.name)]
            called_ns = calls_ns[max(bisect_right(calls_ns, scope.start_ns) - 1, 0)] if calls_ns else 0
            match = [span for span in latest if called_ns <= span.end_ns]
        spans += [Span(scope.start_ns, scope.end_ns, span.owner) for span in match]
    return _parts_joined(spans, thread)


def _name_of(scope_name: str) -> str:
    return identity(*found) if (found := layer_number(scope_name)) else scope_name


def _parts_joined(spans: Iterable[Span], thread: HostThread) -> list[Span]:
    """A layer that checkpoints its own body runs its parts again, but not its scope."""
    joined: list[Span] = []
    for span in spans:
        is_same_layer = joined and joined[-1].owner == span.owner
        if is_same_layer and thread.backward.at(joined[-1].start_ns) is thread.backward.at(span.start_ns):
            span = span._replace(start_ns=joined.pop().start_ns)
        joined.append(span)
    return joined


def mend_ends(
    thread: HostThread, origins: Mapping[AutogradOp, Origin], first_run: Mapping[Row, Spans[Owner]], nodes_ns: list[int]
) -> None:
    """The operator that sets off a recomputation is the last of what is recomputed.

    An inferred edge may give it to the next layer, which would then get the whole recomputation. It goes back.
    """
    for op, origin in origins.items():
        inside_ns = nodes_between(nodes_ns, op.start_ns, op.end_ns)
        owner = first_run[origin.thread].at(origin.time_ns) if inside_ns and origin.thread in first_run else None
        if not owner or owner.forward.scope_names:
            continue
        spans = owner.forward.spans
        first = next((at for at, span in enumerate(spans) if span.owner == owner), 0)
        end = bisect_right(spans, origin.time_ns, key=lambda span: span.start_ns)
        if 0 < first < end:
            so_far = _launched(owner.forward.host, spans[first].start_ns, spans[end - 1].end_ns).total()
            is_at_edge = so_far <= (1 - _SAME_SHARE) * owner.kernel_names().total()
            if is_at_edge and _launched(thread, op.start_ns, inside_ns[-1] + 1).total() > 2 * so_far:
                spans[first:end] = [span._replace(owner=spans[first - 1].owner) for span in spans[first:end]]


def _launched(host: HostThread, start_ns: int, end_ns: int) -> Counter[str]:
    return Counter(event.name for call in launches_between(host.thread, start_ns, end_ns) for event in call.work)


def by_operators(thread: HostThread, backward: list[Span], nodes_ns: list[int]) -> Iterator[tuple[Span, bool]]:
    """Without scopes, forward operators inside a backward one show it, if they launch the layer's kernels again.

    With each span comes whether it is that layer alone: one checkpoint may hold several.
    """
    for start_ns, end_ns, owner in backward:
        inside_ns = nodes_between(nodes_ns, start_ns, end_ns)
        if not inside_ns or owner.forward.scope_names:
            continue
        # It opens the backward operator, even where its first operators are frozen and so leave no record.
        own, until_ns = owner.kernel_names(), inside_ns[-1] + 1
        again = _launched(thread, start_ns, until_ns)
        # No end is kept of the last operator, so it runs for as long as the layers have kernels left.
        layers = max(round(again.total() / own.total()), 1)
        whole = Counter({name: layers * count for name, count in own.items()})
        for call in launches_between(thread.thread, until_ns, end_ns):
            names = Counter(event.name for event in call.work)
            if names - (whole - again) or thread.backward.at(call.start_ns) is not thread.backward.at(inside_ns[-1]):
                break
            again, until_ns = again + names, call.start_ns + 1
        enough = _SAME_SHARE * again.total()
        if sum(again[name] for name in own) >= enough > 0:
            yield Span(start_ns, until_ns, owner), (again & own).total() >= enough
