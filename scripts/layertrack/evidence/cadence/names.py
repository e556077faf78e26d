"""The few things that a kernel's name hints at, whatever the model.

They break ties, raise doubts, and set light kernels apart from a layer's work.
None of them finds a layer, so traces with opaque names are labelled too.
"""

from __future__ import annotations

import re

# rms_norm_kernel, triton_red_fused_add_mean_mul_pow_rsqrt_2
NORM = re.compile(r"(?i)norm(?!al)|mean.*rsqrt")
# flash_bwd_kernel, computeWgradBOffsetsKernel. Inductor also puts "backward" in its forward kernels' names.
GRADIENT = re.compile(r"(?i)^(?!triton_(?:poi|red|per|tem)_).*(?:backward|bwd|[dw]grad|(?<![a-z])grad(?![a-z]))")
# PyTorch's own elementwise, reduction and torch.cat kernels, of which eager norms and optimisers consist
POINTWISE = re.compile(r"elementwise_kernel|\breduce_kernel|multi_tensor_apply|CatArrayBatchedCopy")
# ncclDevKernel_SendRecv, between pipeline stages
HAND_OVER = re.compile(r"(?i)send_?recv|(?<![a-z])(?:send|recv)(?![a-z])")
