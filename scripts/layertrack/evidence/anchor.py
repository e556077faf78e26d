"""The `anchor` method: the user's regex and offset, checked against whatever else the trace holds."""

from __future__ import annotations

import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

from layertrack.errors import Refusal
from layertrack.evidence.model import AnchorMatch, Layer, Pass
from layertrack.kernel_names import short_name
from layertrack.trace.index import Gpu, GpuEvent, start_of

# __nv_bfloat16, result_type: part of a kernel's signature, and no name for it
_TYPE = re.compile(r"(?i)__\w+|b?float\w*|\w+_t(?:ype)?|unsigned|double|lambda|operator")
_PLAIN_WORD = 48  # characters


@dataclass(frozen=True)
class Claim:
    regex: re.Pattern[str]
    offset: int
    phase: str
    evidence: str
    stride: int = 1
    extras: int = 0
    passes: int = 1
    end_regex: re.Pattern[str] | None = None
    trusted: bool = False

    def matches_per_pass(self, depth: int) -> int:
        return depth * self.stride + self.extras

    def anchors(self, matches: list[GpuEvent], depth: int, number: int) -> list[GpuEvent]:
        first = self.offset + number * self.matches_per_pass(depth)
        return matches[first : first + depth * self.stride : self.stride]

    def first_extra(self, matches: list[GpuEvent], depth: int, number: int) -> GpuEvent | None:
        return matches[self.offset + (number + 1) * self.matches_per_pass(depth) - self.extras] if self.extras else None


def matching_kernels(gpu: Gpu, regex: re.Pattern[str]) -> list[GpuEvent]:
    names = {name for name in {event.name for event in gpu.work} if regex.search(name)}
    return [event for event in gpu.work if event.name in names and event.category == "kernel"]


def the_matching_gpu(gpus: list[Gpu], claim: Claim) -> tuple[Gpu, list[GpuEvent]]:
    matching = [(gpu, matches) for gpu in gpus if (matches := matching_kernels(gpu, claim.regex))]
    if not matching:
        raise Refusal(f"no kernel matches --anchor-regex {claim.regex.pattern!r}. --check suggests anchors.")
    if len(matching) > 1:
        pids = ", ".join(str(gpu.pid) for gpu, _ in matching[:8])
        raise Refusal(f"the anchor matches on several GPUs (pids {pids}). Choose one with --pid or --device.")
    return matching[0]


def claimed_passes(gpu: Gpu, matches: list[GpuEvent], claim: Claim, depth: int) -> list[Pass]:
    needed = claim.offset + claim.passes * claim.matches_per_pass(depth)
    if len(matches) < needed:
        raise Refusal(
            f"the anchor matches {len(matches)} kernels, but {claim.passes} pass(es) of {depth} layers from offset "
            f"{claim.offset} need {needed}. Choose a kernel that runs in every layer; --check suggests some."
        )
    ends = matching_kernels(gpu, claim.end_regex) if claim.end_regex else None
    passes = []
    for number in range(claim.passes):
        anchors = claim.anchors(matches, depth, number)
        following = claim.anchors(matches, depth, number + 1)
        limit_ns = following[0].start_ns if following else gpu.work[-1].start_ns + 1
        edges_ns = [*map(start_of, anchors), limit_ns]
        extra = claim.first_extra(matches, depth, number)
        last = anchors[-1] if ends is None else _last_end_match(ends, edges_ns, extra, number)
        cuts = [bisect_left(gpu.work, time_ns, key=start_of) for time_ns in (*edges_ns[:-1], last.start_ns + 1)]
        edges_ns[-1] = min(last.end_ns, limit_ns) if following else last.end_ns
        layers = [
            Layer(at, start_ns, end_ns, gpu.work[cuts[at] : cuts[at + 1]])
            for at, (start_ns, end_ns) in enumerate(pairwise(edges_ns))
        ]
        first = claim.offset + number * claim.matches_per_pass(depth)
        for layer, anchor in zip(layers, anchors, strict=True):
            layer.anchor = AnchorMatch(first + layer.layer_id * claim.stride, anchor)
        landmarks = list(dict.fromkeys(short_name(anchor.name) for anchor in anchors))[:6]
        passes.append(
            Pass(gpu.pid, "layers", "anchor", layers, depth, claim.evidence, claim.phase, landmarks=landmarks)
        )
    return passes


def _last_end_match(ends: list[GpuEvent], edges_ns: list[int], extra: GpuEvent | None, pass_number: int) -> GpuEvent:
    cuts = [bisect_left(ends, time_ns, key=start_of) for time_ns in edges_ns]
    # What follows an extra match, such as a draft model's layer, is not the last layer's, once that has ended.
    if extra and (before_extra := bisect_left(ends, extra.start_ns, key=start_of)) > cuts[-2]:
        cuts[-1] = before_extra
    for layer, (first, end) in enumerate(pairwise(cuts)):
        if end - first != 1:
            raise Refusal(
                f"--end-anchor-regex matches {end - first} kernels in layer {layer} of pass {pass_number}, and must "
                "match one in each. Choose a kernel that runs once a layer, after the anchor, or leave the flag out."
            )
    return ends[cuts[-2]]


def suggest_anchors(gpu: Gpu, first: Pass) -> Iterator[dict[str, object]]:
    """Kernels that run once in each layer of a whole pass, earliest in the layer first, with that pass's offset."""
    names = Counter(event.name for event in gpu.work if event.category == "kernel")
    counts = [Counter(event.name for event in layer.work if event.category == "kernel") for layer in first.layers]
    middle = sorted(first.layers[len(counts) // 2].work, key=start_of)
    for name in (event.name for event in middle if all(count[event.name] == 1 for count in counts)):
        words = (match[0] for match in re.finditer(r"[A-Za-z_]\w{5,}", name) if not _TYPE.fullmatch(match[0]))
        if word := next((word for word in words if sum(word in other for other in names) == 1), None):
            # A long word, such as a GEMM's, is cut to the shortest start that no other kernel has.
            starts = (word[:end] for end in range(min(_PLAIN_WORD, len(word)), len(word) + 1))
            regex = next(start for start in starts if sum(start in other for other in names) == 1)
            anchor = next(event for event in first.layers[0].work if event.name == name)
            offset = sum(event.name == name and event.start_ns < anchor.start_ns for event in gpu.work)
            yield {"anchor_regex": regex, "anchor_offset": offset, "matches": names[name]}
