"""What a GPU can do at best: its maker's dense peaks, and how much of them real kernels reach."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import NamedTuple

from layertrack.evidence.names import Math
from layertrack.trace.index import Gpu, TraceIndex

# TFLOP/s in 16 bits, FP8 and FP4, without sparsity; then TB/s. A variant that is not listed, such as an NVL board or
# a MIG slice, has other peaks.
_PUBLISHED: dict[str, tuple[float | None, ...]] = {
    "NVIDIA A100-SXM4-80GB": (312, None, None, 2.04),
    "NVIDIA A100-SXM4-40GB": (312, None, None, 1.56),
    "NVIDIA A100 80GB PCIe": (312, None, None, 1.94),
    "NVIDIA H100 80GB HBM3": (989, 1979, None, 3.35),
    "NVIDIA H100 PCIe": (756, 1513, None, 2.0),
    "NVIDIA H200": (989, 1979, None, 4.8),
    "NVIDIA H20": (148, 296, None, 4.0),
    "NVIDIA B200": (2250, 4500, 9000, 8.0),
    "NVIDIA GB200": (2500, 5000, 10000, 8.0),
    "NVIDIA B300 SXM6 AC": (2250, 4500, None, 8.0),  # its FP4 figures disagree
    "NVIDIA GB300": (2500, 5000, 15000, 8.0),
    "NVIDIA L4": (121, 242, None, 0.30),
    "NVIDIA L40S": (362, 733, None, 0.86),
    "NVIDIA GeForce RTX 4090": (165, 330, None, 1.01),
    "NVIDIA GeForce RTX 5090": (209.5, 419, 1676, 1.79),
    "AMD Instinct MI300X": (1307, 2610, None, 5.3),
    "AMD Instinct MI325X": (1307, 2610, None, 6.0),
    "AMD Instinct MI355X": (2500, 5000, 10100, 8.0),
}
# ROCm can leave the name empty. By architecture, compute units and GiB of memory:
_UNNAMED = {(9, 4, 304, 192): "AMD Instinct MI300X", (9, 4, 304, 256): "AMD Instinct MI325X"}
_SAME_CHIP = re.compile(r" (?:OAM|VF)$")
# Shares of the peak: the best measured 16-bit GEMMs' arithmetic, and large decode GEMMs' bandwidth on an H100
_COMPUTE_REACH, _AMD_COMPUTE_REACH, MEMORY_REACH = 0.87, 0.68, 0.89


class Peaks(NamedTuple):
    gpu: str  # empty where the trace does not say
    tflops: Mapping[Math, float]
    tb_per_s: float | None

    @property
    def compute_reach(self) -> float:
        return _AMD_COMPUTE_REACH if self.gpu.startswith("AMD") else _COMPUTE_REACH


def published_peaks(index: TraceIndex, gpu: Gpu) -> Peaks:
    name = _SAME_CHIP.sub("", gpu.name or _name_by_properties(index))
    *tflops, tb_per_s = _PUBLISHED.get(name, (None,) * 4)
    known = zip((Math.BITS_16, Math.FP8, Math.FP4), tflops, strict=True)
    return Peaks(name, {math: peak for math, peak in known if peak}, tb_per_s)


def _name_by_properties(index: TraceIndex) -> str:
    try:
        (own,) = {
            (one["computeMajor"], one["computeMinor"], one["numSms"], round(one["totalGlobalMem"] / 2**30))
            for one in index.layout.metadata["deviceProperties"]
        }
    except (LookupError, TypeError, ValueError, OverflowError):  # none are listed, or GPUs of several kinds
        return ""
    return _UNNAMED.get(own, "")
