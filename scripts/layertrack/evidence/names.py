"""The few things that a kernel's name hints at, whatever the model.

They break ties and set light kernels apart from a layer's work. None of them finds a layer, so traces with opaque
names are labelled too.
"""

from __future__ import annotations

import re

# rms_norm_kernel, triton_red_fused_add_mean_mul_pow_rsqrt_2
NORM = re.compile(r"(?i)norm(?!al)|mean.*rsqrt")
# A norm, or the one kernel that only an unfused norm has: vectorized_elementwise_kernel<4, rsqrt_kernel_cuda>
NORMALISES = re.compile(r"(?i)norm(?!al)|rsqrt")
# flash_fwd_kernel, fmha_cutlassF, BatchPrefillWithPagedKVCacheKernel
ATTENTION = re.compile(r"(?i)attention|attn|fmha|flash_(?:fwd|mla)|PagedKV")
# Whatever else mixes tokens: _causal_conv1d_update_kernel, selective_scan_fwd, chunk_gated_delta_rule_fwd
RECURRENCE = re.compile(r"(?i)conv|scan|recurren|delta_rule|mamba|ssm|selective|wkv")
# PyTorch's own elementwise, reduction and torch.cat kernels, of which eager norms and optimisers consist
POINTWISE = re.compile(r"elementwise_kernel|\breduce_kernel|multi_tensor_apply|CatArrayBatchedCopy")
# reduce_kernel<ArgMaxOps>, TopKSamplingFromProbKernel; not upsample_bilinear2d
SAMPLER = re.compile(r"(?i)argmax|(?<!up)(?<!down)(?<!re)(?<!grid_)sampl")
# ncclDevKernel_SendRecv, between pipeline stages
HAND_OVER = re.compile(r"(?i)send_?recv|(?<![a-z])(?:send|recv)(?![a-z])")
# flash_bwd_kernel, computeWgradBOffsetsKernel. Inductor also puts "backward" in its forward kernels' names.
GRADIENT = re.compile(r"(?i)^(?!triton_(?:poi|red|per|tem)_).*(?:backward|bwd|[dw]grad|(?<![a-z])grad(?![a-z]))")
