"""What ran, how it was recorded, and what the recording lost."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

Layout = Literal["uniform", "moe", "dense_then_moe", "alternating", "hybrid", "parallel"]
Launch = Literal["eager", "graph", "piecewise", "capture"]


@dataclass(frozen=True)
class Model:
    depth: int = 12  # the layers that run on this GPU
    layout: Layout = "uniform"
    dense_layers: int = 2  # dense_then_moe: how many come first
    hybrid_period: int = 4  # hybrid: the last of every so many layers has full attention
    one_norm: bool = False  # parallel blocks, as in the "parallel" layout, under any other layout
    fused_norms: bool = True  # otherwise six elementwise kernels a norm, and separate residual adds
    first_norm_differs: bool = True  # L0 has no residual to add
    head_norms: bool = False  # queries and keys are normalised too
    shared_gemm_name: bool = False  # one kernel name for every GEMM; only their durations differ
    opaque_names: bool = False  # names say nothing of the role; copies and collectives keep theirs
    memsets: bool = False
    side_stream: bool = False  # part of each feed-forward block runs beside the rest
    communication: bool = False  # an all-reduce after each half of a layer, on its own stream
    first_layer: int = 0  # above 0, a later pipeline stage: a receive stands in for the embedding
    last_stage: bool = True  # otherwise a send stands in for the final norm, head and sampler
    slow_layer: int | None = None  # its largest GEMM takes slow_factor times as long
    slow_factor: float = 3.0
    shape_seed: int = 0  # the matrix sizes, and so each role's typical duration


@dataclass(frozen=True)
class Capture:
    passes: tuple[Launch, ...] = ("eager", "eager")  # how each step is launched; "capture" runs no kernels
    prefills: int = 0  # so many steps come first as prefill, with other kernels; the rest decode
    # What the trace shows
    module_scopes: bool = True  # "nn.Module: Class_k"; a replay has none for its layers
    numbered_annotations: bool = False  # "model.layers.3", in eager passes
    kernel_paths: bool = False  # args.module_fqn on every kernel of the model
    step_style: Literal["none", "vllm", "sglang", "profiler"] = "none"
    activities: Literal["both", "gpu", "cpu"] = "both"
    cpu_ops: bool = True  # an aten op around each eager launch; always there in training and CPU-only traces
    flows: bool = True
    rocm: bool = False  # HIP launch calls, which carry args.kernel
    epoch_times: bool = False  # microseconds since 1970, too many digits for a float
    # How it ran
    head_in_graph: bool = False
    host_lead_us: int = 0
    host_us_per_op: float = 2  # Python's time between eager launches; from about 30, the GPU waits for the host
    scatter_streams: int = 0  # a replay moves to the next of so many streams at each layer
    own_stream_overlap: float = 0.0  # the share of kernels that start before the one ahead has ended
    noise: float = 0.04  # the relative spread of durations
    draft_steps: int = 0  # speculative decoding: draft passes ahead of each decode step, with the target's kernels
    draft_depth: int = 1
    micro_batches: Literal["none", "layers", "halves"] = "none"  # two of them take turns by layer or half-layer
    training: bool = False  # each step has a backward pass and an optimiser step
    recompute: bool = False
    backward_links: Literal["both", "flows", "sequence_numbers", "none"] = "both"


@dataclass(frozen=True)
class Damage:
    """Positions are indexes into `Trace.work`; see `Trace.index_of`."""

    start: int = 0  # the capture opens with this GPU event
    stop: int | None = None  # and closes just before this one
    lost: tuple[tuple[int, int], ...] = ()  # (first, count): GPU records dropped, while the host side stays whole
    clip_open_scopes: bool = False  # module scopes open at a cut are shortened to it instead of dropped
