"""Passes of one or two layers, which repeat too little for the search: every EAGLE or MTP draft, and cut-down models.

Here names must tell. Each kernel is written as its role (`chain.Alphabet.roles`), and two draft passes then read:

    e.g ng.agng.g ngx   e.g ng.agng.g ngx        e embedding, g GEMM, n norm, a attention, x sampler

A layer has one site at which it mixes tokens. A pass is the sites from one embedding or sampler to the next.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import pairwise

from layertrack.evidence.cadence.likeness import Text
from layertrack.evidence.cadence.reading import Reading
from layertrack.evidence.chain import FEWEST_REPEATS

# Unfused attention is a softmax between two matrix products. A router's leads to routing, and a sampler's to no GEMM.
_UNFUSED_ATTENTION = re.compile(r"(g\.*)s(?=\.*g)")
# No projection lies between it and attention, as with value embeddings or a gather from the cache.
_LOOK_UP_IN_A_LAYER = re.compile(r"e(?=[^ge]*a)")
# A site may have several kernels, and Mamba's has GEMMs among them. Two sites have a norm and a projection between.
_BETWEEN_SITES = re.compile(r"[ecx]|g.*[nm].*g|g.*g.*g")
# A look-up after a router only sorts tokens for the experts. A draft's top-k is its sampler.
_SEAM, _DRAFT_SEAM = re.compile(r"x|(?:^|[nm])[^rnm]*?[ec]"), re.compile("[xec]")
# A norm, fused or in steps, that no other norm follows before the next GEMM
_NORM = re.compile(r"(?:n|m(?:\.?m)*)(?=[^nmga]*(?:g|$))")
# A draft projects the embedding and the target's hidden state into one, before its layer's own projection.
_DRAFT_PROJECTION = re.compile(r"[^g]*g(?=[^g]*[nm][^g]*g)|[^gnm]*g(?=[^g]*g)")
_FEWEST_GEMMS = 2  # of an MLP
_UNCERTAIN_KERNELS = 2  # names do not show whether a residual sum or a cast closes one layer or opens the next


def shallow_readings(text: Text) -> Iterator[Reading]:
    roles = _LOOK_UP_IN_A_LAYER.sub(".", text.codes.translate(text.alphabet.roles))
    if "a" not in roles:
        roles = _UNFUSED_ATTENTION.sub(r"\1a", roles)
    seam = _DRAFT_SEAM if text.alphabet.is_a_drafts else _SEAM
    passes: list[list[range]] = []
    for site in _sites(roles):
        if not passes or seam.search(roles[passes[-1][-1].stop : site.start]):
            passes.append([])
        passes[-1].append(site)
    starts, ends = [0, *(sites[-1].stop for sites in passes)], [*(sites[0].start for sites in passes), len(roles)]
    for sites, start, end in zip(passes, starts, ends[1:], strict=False):
        is_forward = text.alphabet.gradients.isdisjoint(text.codes[sites[0].start : sites[-1].stop])
        if is_forward and len(sites) < FEWEST_REPEATS and (edges := _edges(text, roles, sites, range(start, end))):
            yield Reading(text, tuple(site.start for site in sites), edges, _UNCERTAIN_KERNELS)


def _sites(roles: str) -> list[range]:
    sites: list[range] = []
    for found in re.finditer("a+", roles):
        if sites and not _BETWEEN_SITES.search(roles, sites[-1].stop, found.start()):
            sites[-1] = range(sites[-1].start, found.end())
        else:
            sites.append(range(*found.span()))
    return sites


def _edges(text: Text, roles: str, sites: list[range], room: range) -> tuple[int, ...] | None:
    """`room` reaches from the previous pass's last site to the next one's first."""
    first, last, is_draft = sites[0].start, sites[-1].stop, text.alphabet.is_a_drafts
    lead_from = max(room.start, *(roles.rfind(role, room.start, first) + 1 for role in "ecx"))
    if is_draft and (projection := _DRAFT_PROJECTION.match(roles[lead_from:first])):
        lead_from += projection.end()
    lead, tail = roles[lead_from:first], roles[last : room.stop]
    if "g" not in lead:
        return None
    norm = _NORM.search(lead[: lead.rindex("g") + 1])
    # Without a norm to open it, a layer closes with one. A draft's layer only lacks the first.
    closes_with_a_norm = not norm and not is_draft
    edges = [lead_from + (norm.start() if norm else lead.index("g"))]
    seam = (_DRAFT_SEAM if is_draft else _SEAM).search(tail)
    parts = [(site, roles[site.stop : following.start], False) for site, following in pairwise(sites)]
    parts.append((sites[-1], tail[: seam.end() - 1] if seam else tail, True))
    for site, after, is_last in parts:
        closing = _closing(after, is_last=is_last, has_head=is_draft or bool(seam and seam[0] == "x"))
        is_attention = text.codes[site.start] not in text.alphabet.recurrences
        if not closing or (is_attention and after.count("g", 0, closing[0]) < _FEWEST_GEMMS):
            return None  # attention without an MLP is half a layer, as self-attention before cross-attention is
        edges.append(site.stop + closing[closes_with_a_norm])
    return tuple(edges)


def _closing(after: str, *, is_last: bool, has_head: bool) -> tuple[int, int] | None:
    """Where the norm after a layer starts and ends, counted from its site.

    The first norm follows the output projection and the second the MLP. Mamba and parallel blocks have only one.
    """
    norms = [found.span() for found in _NORM.finditer(after) if "g" in after[: found.start()]]
    if not norms:
        return None
    mlp = after[norms[0][1] : norms[1][0] if norms[1:] else None]
    if mlp.count("g") + ("r" in mlp) < _FEWEST_GEMMS + (has_head and not norms[1:]):
        return norms[0]
    if norms[1:]:
        return norms[1]
    if not is_last:
        return norms[0]
    end = after.rindex("g") if has_head else len(after)  # there is no final norm
    return end, end
