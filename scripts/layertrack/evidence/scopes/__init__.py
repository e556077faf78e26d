"""The `scopes` method: the host says which layer it is running, and correlation ids lead from there to the GPU.

With stacks on, the profiler records each module call. One pass of a three-layer model then reads:

    CausalLM [ Model [ Embedding  Layer_0 [ norm attn norm mlp ]  Layer_1 [...]  Layer_2 [...]  Norm ]  Linear ]

scope    A named span on a host thread: a module call, or an annotation such as `model.layers.3`.
block    The scope, or the few scopes in a row, that may be one layer: Layer_0.
run      Sibling blocks that follow one another: Layer_0 to Layer_2. It is a pass if `evidence.judge` finds no fault.
stack    Runs that share blocks, and so are passes through the same layers.

A block's number is its place in the run. The suffix is no number: the profiler counts instances as it meets them, so a
second tower starts at _24 and a capture that opens in mid-pass calls any layer _0. Only annotations carry true numbers.

Four readers propose runs, each with what the trace shows of it:

1. `modules` searches the `tree` of module calls for the outermost siblings that do most of their parent's work.
   `blocks` says which siblings are layers, and `containers` opens the groups that some models keep them in.
   `ends` looks for the run's start and end, and `missed` for a layer that lies outside the blocks.
2. `numbered` reads annotations that carry a number, after `open_annotations` has closed those that lost their end.
3. `chosen` takes the scopes that --layer-scope names, in place of the search.
4. `kernel_paths` reads a layer's path from the kernels themselves, and needs no host.

`passes` settles between the first three, gathers runs into stacks, and places the whole ones at GPU time.
A stated depth only chooses between readings that the scopes allow. To add a model, write its tree out in
tests/test_scopes.py, and see which step first goes wrong.
"""
