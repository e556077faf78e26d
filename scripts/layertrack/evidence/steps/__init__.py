"""Divide a GPU's work into steps, and give each kernel its stage. Neither needs a depth or a guide.

    order.py     the work in the order of its launches, as a text with one letter for what each name hints at
    scopes.py    annotations, modules and Python frames overwrite the letters under them with a stage
    calls.py     what is left is cut into calls of a model: embedding, layers, head
    turns.py     a call after an optimiser, a sampler or a new annotation opens a step

    ..egagggagggggs.dd egaggs egaggs     a target's pass, its sampler, and two draft passes
    ..FFFFFFFFFFFFS.DDDDDDDDDDDDDDDD

Launch order, not GPU time, decides: the GPU may run a whole step behind the host.
"""

from layertrack.evidence.steps.turns import timeline_of

__all__ = ["timeline_of"]
