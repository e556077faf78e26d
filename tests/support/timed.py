"""Small scoped traces with chosen kernels and times, and the figures that come of them."""

from pathlib import Path
from tempfile import mkdtemp

from support.nested import Kernel, embedding, layers, module, note, record
from support.product import label

LAYER = {
    "rms_norm": 5,
    "gemm_64x32": 40,
    "rotary_embedding": 6,
    "store_kvcache": 4,
    "flash_fwd": 50,
    "gemm_64x16": 20,
    "fused_add_rms_norm": 5,
    "gemm_256x32": 100,
    "silu_and_mul": 10,
    "gemm_128x32": 60,
}  # 300 us, and 9 us of gaps


def kernels(**changes):
    """LAYER, with each named kernel replaced: by another time, by a list of kernels, or by nothing (None)."""
    made = []
    for name, us in LAYER.items():
        change = changes.get(name, us)
        made += [Kernel(name, us=change)] if isinstance(change, int) else change or []
    return made


class Model:
    """Its passes go through the same module instances, as a real model's do."""

    def __init__(self, depth=8):
        self.blocks = [module("Block") for _ in range(depth)]

    def one_pass(self, layer=lambda number: kernels(), step=None, head_us=200):
        blocks = [
            _Same("Block", tuple(layer(number)), is_module=True, of=one) for number, one in enumerate(self.blocks)
        ]
        whole = _Same("Model", (embedding(), *layers(blocks), Kernel("lm_head", us=head_us)), is_module=True, of=self)
        return note(step, whole) if step else whole


class _Same(type(module(""))):
    """A call with a body of its own, of an instance that other calls share."""

    def __init__(self, *arguments, of, **options):
        super().__init__(*arguments, **options)
        self.of = of

    def __hash__(self):
        return id(self.of)

    def __eq__(self, other):
        return getattr(other, "of", None) is self.of


def run_of(layer=lambda number: kernels(), passes=3, depth=8, **options):
    model = Model(depth)
    return record(*(model.one_pass(layer, **options) for _ in range(passes)))


def saved(folder, recording, name="trace.json"):
    return recording.write(Path(mkdtemp(dir=folder), name))


def figures(folder, recording, *flags):
    return label(saved(folder, recording), "--tables-only", "--breakdown", "--json", *flags).succeeded().summary


def said(folder, recording, *flags):
    return label(saved(folder, recording), "--tables-only", *flags).succeeded().stdout
