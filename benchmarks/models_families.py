"""locate on twelve small architectures, forward and backward: false alarms, faults, and KL.

python -m benchmarks.models_families [--models llama ...] [--dtypes bfloat16 ...] [--parts ...]

It needs transformers. Each model is built from a configuration, and four are first trained for a
few steps on this project's licence. A name with a slash is a pretrained model, which is downloaded
and cut to its first layers. Each comparison holds one module's own error, so one candidate carries
several faults. A fault is placed if its module is suspect in its phase, and any other suspect
counts against the run.
"""

import argparse
import copy
import statistics
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import torch
import transformers

import tolmodel
from benchmarks.models_cases import Cached

_SIZES = {"vocab_size": 256, "hidden_size": 64, "num_attention_heads": 4}
_DECODER = _SIZES | {"intermediate_size": 96, "num_key_value_heads": 2, "head_dim": 16}
_EXPERTS = _DECODER | {"moe_intermediate_size": 32, "num_experts_per_tok": 2}
CONFIGS = {
    "llama": _DECODER | {"tie_word_embeddings": True},
    "gpt2": _SIZES | {"bos_token_id": 0, "eos_token_id": 0},
    "gemma2": _DECODER,
    "opt": _SIZES | {"ffn_dim": 96, "word_embed_proj_dim": 64},
    "gpt_neox": _SIZES | {"intermediate_size": 96},
    "bert": _SIZES | {"intermediate_size": 96},
    "mamba": {"vocab_size": 256, "hidden_size": 32, "state_size": 4},
    "mixtral": _DECODER | {"num_local_experts": 4},
    "qwen2_moe": _EXPERTS | {"num_experts": 8, "shared_expert_intermediate_size": 32},
    "gpt_oss": _DECODER | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "granitemoe": _DECODER | {"num_local_experts": 4},
    "deepseek_v3": _SIZES
    | {"intermediate_size": 96, "moe_intermediate_size": 32, "num_key_value_heads": 4}
    | {"n_routed_experts": 8, "num_experts_per_tok": 2, "n_group": 4, "topk_group": 2}
    | {"first_k_dense_replace": 0, "q_lora_rank": 32, "kv_lora_rank": 32}
    | {"qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16},
}
WITH_EXPERTS = ("mixtral", "qwen2_moe", "gpt_oss", "granitemoe", "deepseek_v3")
TRAINED, STEPS = ("llama", "gpt2", "opt", "mixtral"), 60
BATCH, TOKENS, GAIN = 2, 24, 1.02
PARTS = ("fused", "cached", "autocast", "logits", "faults")
# A text that never changes, so that the figures can be repeated.
TEXT = torch.tensor([*(Path(__file__).parents[1] / "LICENSE").read_bytes()])


def text(batch=BATCH, tokens=TOKENS, ids=TEXT):
    return ids.unfold(0, tokens, 1)[torch.randint(len(ids) - tokens, (batch,))]


def pretrained(name, seed, layers):
    """The model, as `build` gives one, and a batch of its tokens."""
    torch.manual_seed(seed)
    config = transformers.AutoConfig.from_pretrained(name, num_hidden_layers=layers)
    model = head_for(config.model_type).from_pretrained(
        name, config=config, dtype=torch.float32, attn_implementation="eager"
    )
    ids = transformers.AutoTokenizer.from_pretrained(name)(bytes(TEXT.tolist()).decode()).input_ids
    return model.eval(), text(ids=torch.tensor(ids))


def head_for(kind):
    masked = kind.endswith(("bert", "berta"))
    return transformers.AutoModelForMaskedLM if masked else transformers.AutoModelForCausalLM


def build(name, steps=0, seed=0, layers=1):
    """In float32, with eager attention and with experts that run one by one."""
    torch.manual_seed(seed)
    spread = {} if steps else {"initializer_range": 0.1}
    config = transformers.AutoConfig.for_model(
        name, **CONFIGS[name] | spread, num_hidden_layers=layers
    )
    model = head_for(name).from_config(
        config, attn_implementation="eager", experts_implementation="eager"
    )
    optimizer = torch.optim.AdamW(model.parameters(), 5e-3)
    for _ in range(steps):
        model(ids := text(8), labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.eval()


def fused(model):
    """A copy with fused attention and grouped experts, where it has them."""
    made = copy.deepcopy(model)
    if made._supports_sdpa:
        made.set_attn_implementation("sdpa")
    if made.config.model_type in WITH_EXPERTS:
        made.set_experts_implementation("grouped_mm")
    return made


class _Steeper(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gain):
        ctx.gain = gain
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.gain, None


def output_gain(module, gain=GAIN):
    def hook(_, args, out):
        return (out[0] * gain, *out[1:]) if isinstance(out, tuple) else out * gain

    module.register_forward_hook(hook)


def input_gradient_gain(module, gain=GAIN):
    def hook(_, args, kwargs):
        if args:
            return (_Steeper.apply(args[0], gain), *args[1:]), kwargs
        return args, kwargs | {"hidden_states": _Steeper.apply(kwargs["hidden_states"], gain)}

    module.register_forward_pre_hook(hook, with_kwargs=True)


def weight_gradient_gain(module, gain=GAIN):
    next(module.parameters(recurse=False)).register_hook(lambda gradient: gradient * gain)


def with_faults(model, inputs, rng, each=3):
    """A candidate, and the phase and kind of the fault in each of some randomly drawn modules."""
    made, recorded = fused(model), tolmodel.record(model, kwargs=inputs, gradients=True)
    held = Counter(id(x) for _, x in made.named_parameters(remove_duplicate=False))
    blocks = {
        name: x
        for name, x in made.named_modules()
        if f"{name}:grad_input" in recorded and name.count(".") > 1 and f"{name}#1" not in recorded
        if recorded[f"{name}:grad_input"].any() and recorded[f"{name}:grad"].any()
    }
    owners = [
        name
        for name, x in blocks.items()
        if [held[id(y)] for y in x.parameters(recurse=False)][:1] == [1]
    ]
    places = {}
    for plant, phase, names in (
        (weight_gradient_gain, "backward", owners),
        (input_gradient_gain, "backward", blocks),
        (output_gain, "forward", blocks),
    ):
        # A gain on a module's output spoils the gradients that its children are given.
        parents = {x.rpartition(".")[0] for x in places if phase == "forward"}
        free = [x for x in names if x not in places and x not in parents]
        for name in rng.choice(free, min(each, len(free)), replace=False).tolist():
            plant(made.get_submodule(name))
            places[name] = phase, plant.__name__.replace("_", " ")
    return made, places


def correct_variant(part, wide, model, inputs):
    """The candidate, the model, and locate's keywords. None where the model has no such variant."""
    ids = {"input_ids": inputs["input_ids"]}
    if part == "fused":
        return fused(model), model, {"kwargs": inputs, "gradients": True}
    if part == "cached" and model.can_generate() and model.config.model_type != "mamba":
        return Cached(fused(model)), model, {"kwargs": ids}
    if part == "logits":
        with torch.no_grad():
            return {"": fused(model)(**ids).logits}, model, {"kwargs": ids}
    if part == "autocast" and model.dtype == torch.bfloat16:
        made = copy.deepcopy(wide)
        made.gradient_checkpointing_enable()
        for part in made.modules():
            # Only blocks in training mode make checkpoints. Those inside keep their dropout off.
            part.training = isinstance(part, transformers.GradientCheckpointingLayer)
            if part.training and isinstance(getattr(part, "dropout", None), float):
                part.dropout = 0.0
        made.forward = torch.autocast("cpu", model.dtype)(made.forward)
        return made, wide, {"kwargs": inputs | {"use_cache": False}, "gradients": True}
    return None


def measure(name, options, totals, margins):
    if "/" in name:
        wide, ids = pretrained(name, options.seed, options.layers)
    else:
        wide, ids = build(name, STEPS * (name in TRAINED), options.seed, options.layers), text()
    mask = (torch.arange(TOKENS) < torch.tensor([[TOKENS], [TOKENS - 5]])).long()
    inputs = {"input_ids": ids, "attention_mask": mask, "labels": ids.where(mask > 0, -100)}
    for dtype in options.dtypes:
        model = copy.deepcopy(wide).to(getattr(torch, dtype))
        # As under a gradient scaler: float16 would lose the gradients of a mean.
        scaled = {"loss": lambda out: out.loss * 1024} if dtype == "float16" else {}
        for part in options.parts:
            if variant := correct_variant(part, wide, model, inputs):
                keywords = variant[2] | (scaled if "gradients" in variant[2] else {})
                found = tolmodel.locate(*variant[:2], **keywords)
                ends, worst = found.end_to_end, max(found.modules, key=lambda x: x.used)
                totals.update([f"correct: {found.verdict}", f"end to end: {ends.verdict}"])
                totals["KL over its limit"] += ends.kl > ends.max_kl
                margins.append((ends.max_kl / ends.kl, ends.kl / ends.expected_kl))
                print(
                    f"{name} {dtype} {part}: {found.verdict}, {len(found.modules)} calls, "
                    f"{worst.used:.2f} used ({worst.name}, {worst.phase}); KL {ends.kl:.2g}, "
                    f"{ends.expected_kl:.2g} expected, at most {ends.max_kl:.2g}",
                    flush=True,
                )
                if not found or ends.verdict != "noise":
                    print(found.explain())
        if "faults" in options.parts:
            candidate, places = with_faults(model, inputs, np.random.default_rng(options.seed))
            found = tolmodel.locate(candidate, model, kwargs=inputs, gradients=True, **scaled)
            suspects = {(x.name, x.phase) for x in found.modules if x.verdict == "suspect"}
            for place, (phase, kind) in places.items():
                totals.update([kind, *[f"{kind}: placed"] * ((place, phase) in suspects)])
                if (place, phase) not in suspects:
                    rows = [x for x in found.modules if (x.name, x.phase) == (place, phase)]
                    print(f"{name} {dtype}: missed {kind} in {place}: {rows}")
            # A gain on an output is one on the gradients too.
            for other in suspects - {(x, y) for x in places for y in (places[x][0], "backward")}:
                totals["suspects without a fault"] += 1
                print(f"{name} {dtype}: also suspect: {other}, beside {places}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    dtypes = "bfloat16", "float16", "float32"
    parser.add_argument("--models", nargs="+", default=list(CONFIGS))
    for flag, choices in (("dtypes", dtypes), ("parts", PARTS)):
        parser.add_argument(f"--{flag}", nargs="+", choices=choices, default=choices)
    parser.add_argument("--seed", type=int, default=0, help="for weights, inputs and faults")
    parser.add_argument("--layers", type=int, default=1)
    options, totals, margins = parser.parse_args(), Counter(), []
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore", FutureWarning)
    warnings.simplefilter("ignore", tolmodel.ToleranceWarning)
    for name in options.models:
        measure(name, options, totals, margins)
    for label, count in sorted(totals.items()):
        print(f"{label}: {count}")
    for label, ratios in zip(
        ("limit over KL", "KL over expected"), zip(*margins, strict=True), strict=False
    ):
        print(
            f"{label}: {min(ratios):.2f} to {max(ratios):.2f}, "
            f"median {statistics.median(ratios):.2f}"
        )


if __name__ == "__main__":
    main()
