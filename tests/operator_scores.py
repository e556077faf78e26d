"""Score inferred operators against the modules that launched the kernels, which the product is not shown.

    python3 tests/operator_scores.py traces FOLDER [TRACE ...]
    python3 tests/operator_scores.py models FOLDER [MODEL_TYPE ...]

`traces` takes the scopes off the public traces in FOLDER, and labels them by cadence. `models` takes the recordings of
architectures.py, so it needs torch and transformers; it keeps the layers' own scopes, and also holds the rates from
each default config against the recorded shapes. Both print shares of the layers' kernel time.

The tables from modules to operators below are model-labelled. A kernel that a module launches itself, between its
projections, may be any of several operators. Time whose module the tables do not know is not scored.
"""

import json
import re
import sys
import tempfile
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "scripts"))

from layertrack.analysis.figures import analyse
from layertrack.evidence.depth import Depth
from layertrack.evidence.request import Request
from layertrack.evidence.select import decide
from layertrack.trace.index import MODULE_PREFIX
from layertrack.trace.indexer import read_index
from layertrack.view.guides import guide_rows
from support.nested import Kernel, layers, module, note, record
from support.product import label

TRACES = "bert-small-h100 qwen1.5-h100 owlv2-h100 gpt-oss-b200 sglang-qwen3-prefill sd3.5-mi300 flux-compiled"
# The first that matches holds. Linear#2/3 is the second of the three calls of Linear that its parent makes.
BY_CLASSES = {
    r"Norm$": "norm",
    r"Rotary": "rope",
    r"Activation$|SiLU$|SiluAndMul$": "activation",
    r"QKVParallelLinear$|SelfAttention/Linear#|Attention/Linear#[123]/4": "qkv",
    r"Attention/RowParallelLinear$|BertSelfOutput/Linear#|Attention/Linear#4/4": "out",
    r"MLPBlock/Linear#": "router",
    r"FusedMoE$": "router experts",
    r"MLP/RowParallelLinear$|BertOutput/Linear#|Linear#(\d)/\1$(?<!1)": "down",
    r"MergedColumnParallelLinear$|Linear#": "up",
    r"Attention(/QuantFP8)?$": "attention rope",
    r"MLP$|Dense$": "activation",
    r"": "other",
}
BY_PATHS = {
    r"(?i)norm(gated)?$|ln_?\w?:": "norm",
    r"indexer": "indexer qkv rope attention",
    r"hyper_connection|_hc\b|altup|laurel|per_layer|message_gate|compressor|adapter": "other",
    r"shared_experts?\b|shared_mlp": "shared_expert",
    r"shared_expert_gate": "shared_expert router",
    r"\.(gate|router)\b": "router",
    r"\.experts\b": "experts router",
    r"[.](([qkv]|q_[ab]|kv(_[ab])?|qkv|query|key|value|in)_proj\w*|c_attn|Wqkv|query_key_value|W[qkv])[:.]": "qkv",
    r"self\.(query|key|value):|project_[qkv]:|linear_attn\.[abg]_proj": "qkv",
    r"(att\w*|mamba|mixer|conv|block|_layer)\.((o|o_[ab]|out|c)_proj|dense|Wo|output\.dense|attention_out)[:.]": "out",
    r"(down_proj|proj_down|fc2|fc_out|4h_to_h|w2|lin2|mlp\.c_proj|mlp\.Wo|^output\.dense):": "down",
    r"^(?!.*att).*((gate|up|gate_up)_proj|fc1|fc_in|c_fc|h_to_4h|w[13]|lin1|Wi|intermediate\.dense):": "up",
    r"(?i)rotary": "rope",
    r"(att\w*|mamba|mixer|conv|self|conv1d|conv_qk\w+)(\.act\w*)?:": "attention rope norm convolution",
    r"(?i)(mlp|feed_forward|ffn|moe):\w*(moe|sparse)": "router experts shared_expert",
    r"(?i)(mlp|feed_forward|ffn):|:\w*(activation|silu|[gr]elu)\w*$": "activation",
    r"^:": "other",
}
# What CUDA calls the kernels that the recorder names after their operators
CUDA_NAMES = {"pow": "pow_tensor_scalar_kernel_impl", "mean": "MeanOps", "gelu": "GeluCUDAKernelImpl"}
CUDA_NAMES |= dict.fromkeys(("clone", "_to_copy", "copy_"), "direct_copy_kernel_cuda")
MOST_LAYERS = 8


def allowed(table, text):
    return next((operators.split() for pattern, operators in table.items() if re.search(pattern, text)), None)


def verdict(operator, truth):
    return "other" if operator == "other" else "right" if operator in truth else "wrong"


def shares(times):
    return ", ".join(f"{times[word] / (times.total() or 1):.2%} {word}" for word in ("right", "other", "wrong"))


def inferred(index, depths):
    decision = decide(index, Request(index.gpus, [Depth(depth, "--num-layers") for depth in depths]))
    figures = analyse(index, guide_rows([] if decision.refusal else decision.passes), decision.left_out)
    return [(row, figures.splitter.split(row)) for row in figures.guides()]


def classes_around(index, layer):
    """For each of a layer's kernels, the modules inside the layer that were running at its launch."""
    scopes = [
        scope
        for scope in index.threads[layer.scope.thread].scopes
        if scope.name.startswith(MODULE_PREFIX) and layer.scope.start_ns < scope.start_ns < layer.scope.end_ns
    ]

    def around(time_ns):
        return [scope for scope in scopes if scope.start_ns <= time_ns < scope.end_ns]

    def class_of(scope):
        name = scope.name.removeprefix(MODULE_PREFIX).rpartition("_")[0]
        if name != "Linear":
            return name
        calls = [s for s in scopes if ": Linear_" in s.name and around(s.start_ns)[:-1] == around(scope.start_ns)[:-1]]
        return f"Linear#{calls.index(scope) + 1}/{len(calls)}"

    return {event.offset: "/".join(map(class_of, around(event.launch.start_ns))) for event in layer.work}


def score_trace(path):
    index, truth, depths = read_index(path), {}, set()
    for row, _ in inferred(index, []):
        classes = classes_around(index, row.guide.layer)
        if any("Attention" in text for text in classes.values()):  # not an autoencoder's convolutions
            depths.add(row.guide.source.depth)
            for event in row.events():
                is_collective = re.search("all_reduce|nccl", event.name)
                operators = ["communication"] if is_collective else allowed(BY_CLASSES, classes[event.offset])
                truth[event.offset] = operators, event.end_ns - event.start_ns
    index = read_index(path)
    for thread in index.threads.values():
        thread.scopes[:] = [scope for scope in thread.scopes if not scope.name.startswith(MODULE_PREFIX)]
    found = {
        event.offset: operator
        for row, split in inferred(index, depths)
        for event, operator in zip(row.events(), split.operators, strict=True)
    }
    times = Counter()
    for offset, (operators, time_ns) in truth.items():
        times[verdict(found.get(offset, "other"), operators)] += time_ns  # a pass that cadence leaves out has none
    return times


def cuda_name(name):
    if match := re.fullmatch(r"(\w+_kernel)<(\w+)>", name):
        return f"void at::native::{match[1]}<{CUDA_NAMES.get(match[2], f'{match[2]}_kernel_cuda')}>(int)"
    return "nvjet_tst_" + name if name.startswith("gemm") else name


def kinds_of_model(kernels, config, tokens):
    """The product's kinds of layer, each with the recorded kernels of a layer that has just its kernels."""
    own = [[one for one in kernels if one[2] == number] for number in range(MOST_LAYERS)]
    own = [[(cuda_name(name), us, path) for name, us, _, path in layer] for layer in own if layer]
    blocks = [module("DecoderLayer", *(Kernel(name, round(us, 3)) for name, us, _ in layer)) for layer in own]
    step = note(f"execute_context_1({tokens})_generation_0(0)", module("Model", "embedding", *layers(blocks), "head"))
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "config.json").write_text(config.to_json_string(use_diff=False))
        flags = "--check", "--json", "--breakdown", "--num-layers", len(own), "--first-layer", 0
        source = record(step).write(Path(scratch, "run.json"))
        if (done := label(source, *flags, "--config", scratch)).code:
            done = label(source, *flags)
    for kind in done.summary["breakdown"][0]["kinds"] if not done.code else ():
        names = [kernel["name"] for kernel in kind["kernels"]]
        yield kind, next(own[at] for at in kind["layer_ids"] if [name for name, *_ in own[at]] == names)


def score_model(folder, model_type, rates):
    from architectures import recording
    from support.meta_recorder import TOKENS, transformers

    times = Counter()
    if not (recorded := recording(folder, model_type)):
        return times
    for kind, layer in kinds_of_model(recorded[1], transformers.AutoConfig.for_model(model_type), TOKENS):
        flops = Counter()
        for kernel, (name, us, path) in zip(kind["kernels"], layer, strict=True):
            if truth := allowed(BY_PATHS, path):
                times[verdict(kernel["operator"], truth)] += us * len(kind["layer_ids"])
            if shape := re.search(r"#(\d+)x(\d+)$", name):
                flops[kernel["operator"]] += 2 * TOKENS * int(shape[1]) * int(shape[2])
        for one in kind["operators"]:
            if one["name"] in ("qkv", "out", "up", "down", "shared_expert"):
                is_right = one["tflops"] and abs(one["tflops"] * one["own_us"] * 1e6 / flops[one["name"]] - 1) < 0.02
                rates["right" if is_right else "wrong" if one["tflops"] else "withheld"] += 1
                if one["tflops"] and not is_right:
                    print(f"{model_type}: a wrong rate for {one['name']}")
    return times


def main():
    what, folder, chosen = sys.argv[1], Path(sys.argv[2]), sys.argv[3:]
    rates, mean, scored = Counter(), Counter(), 0
    if what == "traces":
        scores = ((name, score_trace(folder / f"{name}.json.gz")) for name in chosen or TRACES.split())
    else:
        from support.meta_recorder import MODEL_TYPES, transformers

        transformers.logging.set_verbosity(transformers.logging.CRITICAL)
        scores = ((name, score_model(folder, name, rates)) for name in chosen or MODEL_TYPES)
    for name, times in ((name, times) for name, times in scores if times):
        scored += 1
        mean.update({word: time / times.total() for word, time in times.items()})
        if what == "traces" or chosen or times["wrong"] > 0.01 * times.total():
            print(f"{name}: {shares(times)}", flush=True)
    print(f"The mean of {scored} {what}: {shares(mean)}")
    if rates:
        print("Rates from the config:", json.dumps(rates))
    return bool(mean["wrong"] > 0.01 * scored or rates["wrong"])


if __name__ == "__main__":
    sys.exit(main())
