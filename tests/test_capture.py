"""The snippets of references/capture.md, run on real PyTorch and labelled by the product."""

import subprocess
import sys

import pytest

from support.pages import code_blocks
from support.product import labelled_view
from support.tools import require
from synthetic import read_events, span_ns

pytestmark = pytest.mark.torch

# Each layer has an operator of its own, which shows a wrong number without relying on any scope.
OPERATORS = ["sin", "cos", "tanh", "erf", "atan"]
MODEL = f"""
from collections import OrderedDict

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self, operator):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(128), nn.Linear(128, 512), nn.Linear(512, 128)
        self.operator = getattr(torch, operator)

    def forward(self, x):
        return x + self.down(self.operator(self.up(self.norm(x))))


class Body(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(64, 128)
        self.layers = nn.ModuleList(map(Block, {OPERATORS}))

    def forward(self, tokens):
        x = self.embedding(tokens)
        for layer in self.layers:
            x = layer(x)
        return x


torch.set_num_threads(1)
model = nn.Sequential(OrderedDict(model=Body(), head=nn.Linear(128, 64)))
inputs = torch.arange(64).repeat(16)
"""
STACKS, HOOKS = (code for _, code in code_blocks("capture.md", "python"))


def record(snippet, folder):
    require("torch")
    done = subprocess.run([sys.executable, "-c", MODEL + snippet], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    (trace,) = folder.glob("*.trace.json.gz")
    return trace


def assert_each_guide_covers_its_own_operator(events):
    def under(guide):
        start, end = span_ns(guide)
        names = (e["name"] for e in events if e.get("cat") == "cpu_op" and start <= span_ns(e)[0] < end)
        return [operator for name in names if (operator := name.removeprefix("aten::")) in OPERATORS]

    guides = sorted((event for event in events if event.get("cat") == "layer_guide"), key=span_ns)
    assert [(guide["name"], under(guide)) for guide in guides] == [(f"L{n}", [op]) for n, op in enumerate(OPERATORS)]


def test_python_stacks_label_themselves(tmp_path):
    assert_each_guide_covers_its_own_operator(read_events(labelled_view(record(STACKS, tmp_path))))


def test_hooks_label_a_trace_that_has_no_stacks(tmp_path):
    events = read_events(labelled_view(record(HOOKS, tmp_path)))
    annotations = [event["name"] for event in events if event.get("cat") == "user_annotation"]
    assert sorted(annotations) == [f"model.layers.{number}" for number in range(len(OPERATORS))]
    assert not any(event.get("cat") == "python_function" for event in events)
    assert_each_guide_covers_its_own_operator(events)
