"""Hold every proven pass against the faults that profilers leave in a record, whichever method proved it.

    claims.py      Is there work among a layer's own that no layer claims?
    order.py       Do the guides run in order, and does each record fit on its stream?
    calls.py       Are there launches without work?
    make_up.py     Is a layer made up as no other is?
    odd_layers.py  Do lost or misplaced records explain that?

A check repairs what the trace settles. Otherwise it gives the layer a doubt, or leaves the pass out.
Wrong correlation ids (trace/stream_order.py) and unclosed frames (evidence/unclosed.py) are mended before any method.

The last two checks see only a layer whose kernels few others share, and that no other pass has at the same place.
A first or last layer may lack a kernel or two by design, and as many may cross a boundary that is inferred.
"""

from __future__ import annotations

from collections import defaultdict

from layertrack.evidence.advice import Remedy
from layertrack.evidence.audit.calls import LostCalls
from layertrack.evidence.audit.claims import claim_replayed_work, claim_strays
from layertrack.evidence.audit.make_up import MakeUps
from layertrack.evidence.audit.odd_layers import doubt_odd_layers
from layertrack.evidence.audit.order import doubt_impossible_records, put_in_order
from layertrack.evidence.model import Findings, Pass
from layertrack.trace.index import TraceIndex

_OUT_OF_ORDER = "its layers' GPU work does not run in their order, so times or correlation ids are wrong"


def audit(passes: list[Pass], index: TraceIndex) -> Findings:
    """The same passes with their doubts, less those that are left out."""
    findings, lost_calls = Findings(), LostCalls(index)
    disordered = set()
    for gpu in index.gpus:
        own = [found for found in passes if found.pid == gpu.pid and not found.host_thread]
        if claimed := claim_strays(own, gpu):
            findings.notes.append(
                f"On GPU {gpu.pid}, the launches of {claimed} kernels or copies were not recorded. "
                "Each is counted in the layer that runs before and after it on its stream."
            )
        for found in own:
            claim_replayed_work(found, gpu)
        disordered |= {found for found in own if not put_in_order(found)}
        doubt_impossible_records(own, gpu)
        rows = defaultdict(list)
        for found in own:
            rows[found.stack, found.direction].append(found)
        for row in rows.values():
            make_ups = MakeUps(row)
            lost_calls.doubt(row, make_ups)
            for odd in make_ups.odd_layers():
                doubt_odd_layers(odd, gpu)
    for found in passes:
        if found in disordered or found.forward in disordered:
            findings.leave_out(found, _OUT_OF_ORDER, Remedy.FEWER_STEPS)
        else:
            findings.passes.append(found)
    return findings
