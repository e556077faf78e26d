"""Divide a GPU's work into steps, and give each kernel its stage. Neither needs a depth or a guide.

    order.py     the work in the order of its launches, as a text with one letter for what each name hints at
    scopes.py    annotations, modules and Python frames overwrite the letters under them with a stage
    marks.py     so do labelled passes, and telling kernels: gradients, optimisers, samplers
    calls.py     what is left is cut into calls of a model: embedding, layers, head
    lesser.py    a smaller model's calls between the target's are drafts, if anything shows speculation
    stages.py    applies these in that order
    turns.py     a call after an optimiser, a sampler or a new annotation opens a step
    lengths.py   a step lasts until the next begins on the GPU, unless something is missing

    ..egagggagggggs.dd egaggs egaggs     a target's pass, its sampler, and two draft passes
    ..FFFFFFFFFFFFS.DDDDDDDDDDDDDDDD

The hints are e embedding, g matrix product, a attention and its like, s sampler, c communication, l loss, b gradient,
o optimiser, v accepts drafts, t builds a draft tree, d prepares a draft, x unknown, and a dot for light work.
The marks are F forward (L where it has guides, V once it is known to verify), S sampling, B backward, O optimizer,
and for a draft A ahead of the target's pass, D behind it, and M where nothing says which.
Launch order, not GPU time, decides: the GPU may run a whole step behind the host.
"""

from layertrack.evidence.steps.lengths import timeline_of

__all__ = ["timeline_of"]
