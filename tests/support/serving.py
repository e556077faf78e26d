"""A decode loop whose host launches each kernel just in time, so that whatever delays the host idles the GPU."""

from contextlib import contextmanager

from support.nested import HOST, Recording
from support.timed import LAYER

DEPTH = 6
LATENCY_US = 4


class Loop(Recording):
    def __init__(self):
        super().__init__()
        self.now_us, self.launches = 10**6, 0

    def add(self, category, name, start_us, us, row=(HOST, HOST), **args):
        place = {"pid": row[0], "tid": row[1], "ts": start_us, "dur": us}
        self.events.append({"ph": "X", "cat": category, "name": name, **place, "args": args})

    @contextmanager
    def inside(self, name, category="python_function"):
        start_us = self.now_us - LATENCY_US - 1
        yield
        self.add(category, name, start_us, self.now_us - LATENCY_US - 1 - start_us)

    def wait(self, us, name=None, category="python_function", row=(HOST, HOST)):
        if name:
            self.add(category, name, self.now_us, us - LATENCY_US - 1, row)
        self.now_us += us

    def kernel(self, name, us):
        self.launches += 1
        self.add("cuda_runtime", "cudaLaunchKernel", self.now_us - LATENCY_US, 2, correlation=self.launches)
        self.add("kernel", name, self.now_us, us, (0, 7), correlation=self.launches)
        self.now_us += us + 1

    def beside(self, name, start_us, us, category="gpu_memcpy"):
        self.add(category, name, start_us, us, (0, 30))

    def step(self, in_layer=lambda number: None, annotation="step[DECODE bs=8]"):
        """`in_layer` is called before each layer's MLP."""
        with self.inside(annotation, "user_annotation"), self.inside("nn.Module: Model_0"):
            self.kernel("index_select", 10)
            for number in range(DEPTH):
                with self.inside(f"nn.Module: Block_{number}"):
                    for name, us in LAYER.items():
                        if name == "gemm_256x32":
                            in_layer(number)
                        self.kernel(name, us)
            self.kernel("gemm_lm_head", 200)
        self.kernel("argmax", 20)
