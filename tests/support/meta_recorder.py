"""Run a Transformers model of real size on the meta device, and note the kernels that a GPU would run for it."""

import os
import re
import warnings
from typing import NamedTuple

os.environ["HF_HUB_OFFLINE"] = "1"  # some default configs name a model on the hub

import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

MODEL_TYPES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
TOKENS, MOST_KERNELS = 16, 40_000
LAUNCH_US, BYTES_PER_US = 2, 2.5e6
NO_KERNEL = ("empty", "_unsafe_view", "lift_fresh", "new_empty", "scalar_tensor", "_local_scalar", "unsafe_split")
# Operators without the pointwise tag that CUDA also runs with its elementwise kernels.
ELEMENTWISE = re.compile(r"copy|fill|zeros|ones|full|arange|^index(_put_?)?$|gather|scatter|floor_div|repeat|flip|pad")
REDUCTIONS = {"mean", "sum", "amax", "max", "min", "argmax", "var", "any", "all", "linalg_vector_norm"}


class Kernel(NamedTuple):
    name: str  # a matrix product's ends in "#" and its shape
    us: float
    layer: int | None
    module: str  # the innermost one, by its path in the layer and its class: "mlp.up_proj:Linear"


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.kernels, self.layer, self.modules = [], None, [""]

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        operator = func.overloadpacket.__name__
        if operator == "_local_scalar_dense" and args[0].is_meta:
            return False if args[0].dtype == torch.bool else 1  # a meta tensor has no value
        result = func(*args, **(kwargs or {}))
        tensors = [leaf for leaf in tree_leaves((args, result)) if isinstance(leaf, torch.Tensor) and leaf.is_meta]
        if tensors and not func.is_view and not operator.startswith(NO_KERNEL):
            self.kernels.append(self.kernel(func, operator, tensors))
        if len(self.kernels) > MOST_KERNELS:
            raise OverflowError("too many kernels")
        return result

    def kernel(self, func, operator, tensors):
        sizes = [tensor.numel() * tensor.element_size() for tensor in tensors]
        if operator.startswith(("embedding", "index", "gather")):
            sizes = sizes[-1:]  # it reads only what it returns
        if operator.endswith("mm"):
            name = f"gemm_{operator}#{'x'.join(map(str, tensors[-2].shape[-2:]))}"
        elif operator in REDUCTIONS:
            name = f"reduce_kernel<{operator}>"
        elif torch.Tag.pointwise in func.tags or ELEMENTWISE.search(operator):
            name = f"elementwise_kernel<{operator}>"
        else:
            name = "CatArrayBatchedCopy" if operator in ("cat", "stack") else f"{operator}_kernel"
        return Kernel(name, LAUNCH_US + sum(sizes) / BYTES_PER_US, self.layer, self.modules[-1])

    def follow(self, path, module):
        module.register_forward_pre_hook(lambda *_: self.modules.append(f"{path}:{type(module).__name__}"))
        module.register_forward_hook(lambda *_: self.modules.pop() and None)


def fused_attention(query, key, value, *_, **__):
    """One kernel, as on a GPU. The meta device would take the unfused path."""
    return flash_attention(query, key, value)


@torch.library.custom_op("recorded::flash_attention", mutates_args=())
def flash_attention(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    raise AssertionError("only the meta device is used")


flash_attention.register_fake(lambda query, key, value: query.new_empty(*query.shape[:-1], value.shape[-1]))


def record(model_type):
    """The depth of the model's default config, and the kernels of one step with greedy sampling."""
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    torch.nn.functional.scaled_dot_product_attention = fused_attention
    config = transformers.AutoConfig.for_model(model_type)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    stacks = [module for module in model.modules() if isinstance(module, torch.nn.ModuleList)]
    layers = max(stacks, key=lambda stack: sum(parameter.numel() for parameter in stack.parameters()))
    recorder = Recorder()
    for number, layer in enumerate(layers):
        layer.register_forward_pre_hook(lambda *_, number=number: setattr(recorder, "layer", number))
        layer.register_forward_hook(lambda *_: setattr(recorder, "layer", None))
        for path, module in layer.named_modules():
            recorder.follow(path, module)
    tokens = torch.ones(1, TOKENS, dtype=torch.long, device="meta")
    with torch.no_grad(), recorder:
        model(input_ids=tokens, use_cache=False).logits[:, -1].float().softmax(-1).argmax(-1)
    if {kernel.layer for kernel in recorder.kernels} != {None, *range(len(layers))}:
        raise LookupError("the largest module list is not the stack")
    return len(layers), recorder.kernels
