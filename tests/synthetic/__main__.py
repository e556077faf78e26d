"""Regenerate the README's sample trace."""

from pathlib import Path

from . import Capture, Model, Trace, generate

SAMPLE = Path(__file__).resolve().parent.parent / "fixtures" / "sample.trace.json.gz"


def sample() -> Trace:
    model = Model(depth=12, layout="dense_then_moe", side_stream=True, communication=True, slow_layer=7)
    return generate(model, Capture(passes=("eager",) * 2, prefills=2, step_style="sglang", cpu_ops=False), seed=7)


if __name__ == "__main__":
    print(sample().write(SAMPLE))
