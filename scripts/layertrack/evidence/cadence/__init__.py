"""The `cadence` method: find layers in the order of the kernels alone, then hold their number against a known depth.

Write each kernel name as a letter. Two passes of a three-layer model then read:

    E nQAOnUD nQAOnUD nQAOnUD nHS   E nQAOnUD nQAOnUD nQAOnUD nHS        E embedding, n norm, A attention, H head

frame    A stretch that hard evidence bounds: a step, a graph replay, a backward pass (`evidence.chain`).
mark     A kernel, or two in a row, that may come once in each layer: A, but also n and H.
gap      The text from one mark to the next: "AOnUDnQ".
run      Marks whose gaps are alike and hold no seam. The gaps of n alternate, "nQAO" and "nUD", so n has no run.
seam     A gap in which one pass ends and another begins. "AOnUDnHSEnQ" adds H, S and E, which close and open a run.
reading  A run cut into layers, with the work before and after it: "E", three times "nQAOnUD", "nHS".

The steps, in order. `survey` takes the first five, and `stacks` the last:

1. `runs` lists the runs of every mark in a frame, with `seams` and the one measure in `likeness`.
   Before that, `disorder` puts a replay's shuffled names back in order.
2. `boundaries` cuts a run into a `reading`, where its two ends say that a layer opens and closes.
3. `weighing` keeps the best reading of each span: the one with the most layers, unless it is a loop inside a layer.
   `pattern` adds the readings that only a config's layer kinds can find, and `shallow` those of one or two layers.
4. `other_repeats` drops what is no stack: steps, loops and stretches of a convolutional network.
5. `checks` tells `evidence.judge` what a `sighting` shows, which is a reading at its place in the trace.
   `losses` looks for idle time that could hide a layer, and `direction` for backward passes.
6. `stacks` gives numbers to the whole readings that have a known depth, and `left_out` lists the rest.

`backward` pairs the backward passes with labelled ones, and `draft_passes` takes the same steps over a draft's work.
Steps 1 to 5 cut no layer to fit a stated depth, apart from `pattern`, so a wrong depth cannot shape the layers.
To add a model, write its kernels out in tests/test_cadence.py, and see which step first goes wrong.
"""

from layertrack.evidence.cadence.stacks import Candidate, Labeller
from layertrack.evidence.cadence.survey import Survey

__all__ = ["Candidate", "Labeller", "Survey"]
