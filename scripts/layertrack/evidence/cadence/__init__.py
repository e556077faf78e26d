"""The `cadence` method: find layers in the order of the kernels alone, then hold their number against a known depth.

Write each kernel name as a letter. Two passes of a three-layer model then read:

    E nQAOnUD nQAOnUD nQAOnUD nHS   E nQAOnUD nQAOnUD nQAOnUD nHS        E embedding, n norm, A attention, H head

frame    A stretch that hard evidence bounds: a step, a graph replay, a backward pass (`evidence.chain`).
mark     A kernel, or two in a row, that may come once in each layer: A, but also n and H.
gap      The text from one mark to the next: "AOnUDnQ".
run      Marks whose gaps are alike and hold no seam. The gaps of n alternate, "nQAO" and "nUD", so n has no run.
seam     A gap in which one pass ends and another begins. "AOnUDnHSEnQ" adds H, S and E, which close and open a run.
reading  A run cut into layers, with the work before and after it: "E", three times "nQAOnUD", "nHS".
fault    Why a reading is no whole pass: a code and its facts.

The steps, in order. `survey` takes the first four, and `stacks` the last:

1. `runs` lists the runs of every mark in a frame, with `seams` and the one measure in `likeness`.
   Before that, `disorder` puts a replay's shuffled names back in order.
2. `boundaries` cuts a run into a `reading`, where its two ends say that a layer opens and closes.
3. `weighing` keeps the best reading of each span: the one with the most layers, unless it is a loop inside a layer.
   `pattern` adds the readings that only a config's layer kinds can find.
4. `checks` is the table of faults, and `faults` has their words. They judge a `sighting`, which is a reading at its
   place in the trace. `losses` looks for idle time that could hide a layer, and `direction` for backward passes.
5. `stacks` gives numbers to the whole readings that have a known depth.

Steps 1 to 4 never see the stated depth, apart from `pattern`, so a wrong depth cannot shape the layers.
To add a model, write its kernels out in tests/test_cadence.py, and see which step first goes wrong.
"""

from layertrack.evidence.cadence.stacks import Candidate, Labeller
from layertrack.evidence.cadence.survey import Survey

__all__ = ["Candidate", "Labeller", "Survey"]
