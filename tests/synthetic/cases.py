"""Random cases for the property that every label given is right."""

from __future__ import annotations

import random
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import get_args

from .edits import damage
from .engine import generate
from .model import layer_kind
from .options import Capture, Damage, Launch, Layout, Model
from .trace import Trace

EAGER: tuple[Launch, ...] = ("eager",)


@dataclass(frozen=True)
class Case:
    seed: int
    model: Model
    capture: Capture
    damage: Damage
    stated_depth: int | None
    states_first_layer: bool
    file_name: str
    trace: Trace = field(repr=False)

    @property
    def flags(self) -> list[str]:
        flags = [] if self.stated_depth is None else ["--num-layers", str(self.stated_depth)]
        return flags + (["--first-layer", str(self.model.first_layer)] if self.states_first_layer else [])

    @property
    def has_a_whole_pass(self) -> bool:
        """Then the true depth and first layer are evidence enough for every undamaged pass of the target."""
        return self.capture.micro_batches == "none" and any(
            p.undamaged and (p.stack, p.direction) == ("target", "forward") for p in self.trace.passes
        )

    def write(self, folder: Path) -> Path:
        return self.trace.write(folder / self.file_name)


def _model(rng: random.Random) -> Model:
    layout = rng.choice(get_args(Layout))
    period = rng.choice((3, 4))
    depth = rng.choice((4, 5, 6, 7, 8, 8, 9, 10, 12, 12, 16, 24))
    if layout == "hybrid":
        depth = period * rng.randint(2, 4)
    staged = rng.random() < 0.1
    first_layer = depth * rng.randint(0, 2) if staged else 0
    return Model(
        depth=depth,
        layout=layout,
        dense_layers=rng.randint(1, min(3, depth - 3)),
        hybrid_period=period,
        fused_norms=rng.random() < 0.75,
        first_norm_differs=rng.random() < 0.7,
        head_norms=rng.random() < 0.3,
        shared_gemm_name=rng.random() < 0.3,
        opaque_names=rng.random() < 0.4,
        memsets=rng.random() < 0.25,
        side_stream=rng.random() < 0.25,
        communication=rng.random() < 0.3,
        first_layer=first_layer,
        last_stage=not staged or (first_layer > 0 and rng.random() < 0.5),
        slow_layer=first_layer + rng.randrange(depth) if rng.random() < 0.2 else None,
        shape_seed=rng.randrange(1000),
    )


def _capture(rng: random.Random, model: Model) -> Capture:
    launch: Launch = rng.choice(("eager", "graph", "graph", "piecewise"))
    count = rng.choice((1, 2, 2, 3, 3, 4, 6 if model.depth < 10 else 2))
    prefills = int(rng.random() < 0.25)
    capture = Capture(
        passes=EAGER * prefills + (launch,) * (count - prefills),
        prefills=prefills,
        module_scopes=rng.random() < 0.4,
        numbered_annotations=rng.random() < 0.08,
        kernel_paths=rng.random() < 0.05,
        step_style=rng.choice(("none", "none", "vllm", "sglang", "profiler")),
        activities="gpu" if rng.random() < 0.2 else "both",
        cpu_ops=rng.random() < 0.3,
        flows=rng.random() < 0.5,
        rocm=rng.random() < 0.2,
        epoch_times=rng.random() < 0.15,
        head_in_graph=rng.random() < 0.5,
        host_lead_us=rng.choice((0, 0, 0, 300, 3000, 400_000)),
        host_us_per_op=rng.choice((2, 2, 40)),
        scatter_streams=rng.choice((0, 0, 0, 5, 144)),
        own_stream_overlap=rng.choice((0, 0, 0.1, 0.6)),
        noise=rng.choice((0.01, 0.04, 0.04, 0.1)),
    )
    shape = rng.random() if model.last_stage and not model.first_layer else 1
    if shape < 0.15:
        return replace(capture, draft_steps=rng.randint(1, 5), draft_depth=rng.choice((1, 1, 1, 2)))
    if shape < 0.23:
        by_halves = set(capture.passes) == {"graph"} and rng.random() < 0.5
        return replace(capture, micro_batches="halves" if by_halves else "layers")
    if shape < 0.33:
        return replace(
            capture,
            passes=EAGER * min(count, 2),
            prefills=2,
            step_style=rng.choice(("none", "profiler")),
            training=True,
            recompute=rng.random() < 0.4,
            backward_links=rng.choice(("both", "both", "flows", "sequence_numbers", "none")),
        )
    return capture


def _damage(rng: random.Random, trace: Trace) -> Damage:
    if rng.random() < 0.45:
        return Damage()
    work = trace.work
    edges = [i for i in range(1, len(work)) if work[i].layer != work[i - 1].layer]

    def position() -> int:
        """Half fall exactly between layers, where what remains looks most like a whole pass."""
        return rng.choice(edges) if rng.random() < 0.5 else rng.randrange(1, len(work))

    early, late = sorted((position(), position()))
    kind = rng.choice(("start", "start", "stop", "both", "both", "few lost", "span lost", "first lost"))
    if kind.endswith("lost"):
        spans = {
            "few lost": ((early, rng.randint(1, 3)), (late, 1)),
            "span lost": ((early, next((e for e in edges[:: rng.randint(1, 3)] if e > early), len(work)) - early),),
            "first lost": ((0, early),),
        }
        return Damage(lost=spans[kind])
    return Damage(
        start=0 if kind == "stop" else early,
        stop=None if kind == "start" or late == early else late,
        clip_open_scopes=rng.random() < 0.3,
    )


def _stated_depth(rng: random.Random, model: Model, capture: Capture) -> int | None:
    draw, depth = rng.random(), model.depth
    if draw < 0.68:
        return depth if draw < 0.6 else None
    kinds = Counter(layer_kind(model, model.first_layer + index) for index in range(depth))
    mistakes = [depth - 1, depth + 1, depth // 2, depth * 2, len(capture.passes), *kinds.values()]
    if capture.draft_steps:
        mistakes += [depth + capture.draft_steps * capture.draft_depth, capture.draft_steps] * 2
    return rng.choice([wrong for wrong in mistakes if wrong != depth and wrong > 1])


def random_case(seed: int) -> Case:
    rng = random.Random(f"case {seed}")
    model = _model(rng)
    capture = _capture(rng, model)
    whole = generate(model, capture, seed)
    harm = _damage(rng, whole)
    # A later stage shows itself by its receive. Damage can take that away, so then the file's name must tell.
    named_stage = model.first_layer and (harm != Damage() or rng.random() < 0.5)
    return Case(
        seed=seed,
        model=model,
        capture=capture,
        damage=harm,
        stated_depth=_stated_depth(rng, model, capture),
        states_first_layer=bool(model.first_layer) and rng.random() < 0.6,
        file_name=f"run-TP-0-PP-{model.first_layer // model.depth}.trace.json"
        if named_stage
        else "run-TP-0.trace.json",
        trace=whole if harm == Damage() else damage(whole, harm),
    )
