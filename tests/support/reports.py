"""Reports with no trace behind them, for sizes and names that would be slow or awkward to get from a run."""

import hashlib
import json

EPOCH_NS = 1_700_000_000_000_000_001  # more digits than a double holds
LAYER_NS = 400_000


def write_report(trace, report, suffix=".layers.json"):
    """Beside the trace and as the trace's own, or as it stands if it is text."""
    if not isinstance(report, str):
        report = json.dumps({"output_sha256": hashlib.sha256(trace.read_bytes()).hexdigest(), **report})
    trace.with_name(trace.name + suffix).write_text(report, encoding="utf-8")


def wall_us(layer_id):
    """L1 is three times as slow as the rest of its kind, and every fourth layer is of a slower kind."""
    return 300.0 if layer_id == 1 else 150.0 if layer_id % 4 == 3 else 100.0


def kind_of(layer_id):
    return "B" if layer_id % 4 == 3 else "A"


def made_up_report(depth=8, passes=3, stacks=1, text="name"):
    """`text` goes wherever a trace or a user chooses the words."""
    report = {
        "schema_version": 1,
        "status": "labelled",
        "source_file": f"source {text}",
        "source_sha256": "ab" * 32,
        "output_file": f"output {text}",
        "restorable": True,
        "partial": False,
        "self_check": "passed",
        "evidence": f"evidence {text}",
        "notes": [f"note {text}"],
        "repairs": {f"repair {text}": 2},
        "compact_view": True,
        "gpus": [
            {"pid": 0, "device": 0, "name": f"gpu {text}", "events": 900, "streams": 144, "lanes": 6}
            | {"hidden_in_source": 17, "implausible_events": 0}
        ],
        "stacks": [],
        "labelled_passes": [],
        "left_out": [{"pid": 0, "stack": text, "start_relative_ms": 0.5, "reason": f"reason {text}"}],
        "layers": [],
        "layer_groups": [],
    }
    for number in range(stacks):
        stack = {"pid": 0, "stack": f"stack{number} {text}", "direction": "forward"}
        group = {**stack, "phase": f"phase {text}", "method": "scopes"}
        report["stacks"].append(
            {**stack, "row_name": "Layer guide", "depth": depth, "first_layer": 0, "last_layer": depth - 1}
            | {"passes": passes, "landmarks": [f"landmark {text}"]}
            | {"methods": ["scopes"], "evidence": [f"why {text}"], "verification": "verified", "time_base": "gpu"}
        )
        report["layer_groups"].append({**group, **_figures(depth, passes, text)})
        for index in range(passes):
            start_ns = EPOCH_NS + (number * passes + index) * depth * LAYER_NS
            one = {**group, "pass_index": index}
            report["labelled_passes"].append({**one, **_span(start_ns, depth * LAYER_NS)})
            report["layers"] += [{**one, **_layer(layer_id, start_ns, text)} for layer_id in range(depth)]
    guides = [[layer_id * LAYER_NS / 1000, wall_us(layer_id), layer_id] for layer_id in range(depth)]
    report["sample_pass"] = {
        "pid": 0,
        "stack": f"stack0 {text}",
        "pass_index": 0,
        "duration_us": depth * LAYER_NS / 1000,
        "guides": guides,
        "names": [f"kernel {text}"],
        "lanes": [{"name": f"lane {text}", "slices": [[start_us, dur_us, 0] for start_us, dur_us, _ in guides]}],
        "omitted_slices": 0,
    }
    return report


def _span(start_ns, length_ns):
    return {"start_ns": str(start_ns), "end_ns": str(start_ns + length_ns)}


def _layer(layer_id, pass_start_ns, text):
    time_us = wall_us(layer_id)
    return {
        **_span(pass_start_ns + layer_id * LAYER_NS, int(time_us * 1000)),
        "layer_id": layer_id,
        "kind": kind_of(layer_id),
        "wall_us": time_us,
        "kernel_us": time_us - 10,
        "idle_us": 10.0,
        "communication_us": 0.0,
        "kernels": 9,
        "top_kernels": [{"name": f"top {text}", "us": 40.0, "count": 2}],
    }


def _figures(depth, passes, text):
    return {
        "passes": passes,
        "figures": "These figures are exact.",
        "kinds": [
            {"kind": kind, "layer_ids": [one for one in range(depth) if kind_of(one) == kind], "kernels": 9}
            | {"median_wall_us": time_us, "median_kernel_us": time_us - 10, "own_kernels": [f"own {text}"]}
            for kind, time_us in (("A", 100.0), ("B", 150.0))
        ],
        "layers": [
            {"layer_id": one, "kind": kind_of(one), "spread_us": 0.0, "median_kernel_us": wall_us(one) - 10}
            | dict.fromkeys(("median_wall_us", "min_wall_us", "max_wall_us"), wall_us(one))
            | {"median_idle_us": 10.0, "median_communication_us": 0.0}
            for one in range(depth)
        ],
        "slowest": [1, 3],
        "outliers": [
            {"layer_id": 1, "kind": "A", "ratio": 3.0, "excess_us": 200.0}
            | {"cause": f"cause {text}", "cause_excess_us": 190.0}
        ],
    }
