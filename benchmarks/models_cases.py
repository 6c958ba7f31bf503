"""Four transformers models, with the correct variants and the faults of `benchmarks.models`."""

import copy
import io
import warnings
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils._pytree import tree_map_only

import tolmodel

TEXT = (
    "The capital of France is Paris, a city that has long been known for its museums and its food.",
    "Floating-point addition is not associative.",
)
# Short inputs keep the benchmark cheap: the side of an image, and Whisper's 50 positions a second.
PIXELS, AUDIO_POSITIONS, TOKENS = 84, 50, 16


@dataclass(frozen=True)
class Subject:
    """`stacks` hold the blocks. The rest name a block's modules."""

    source: str
    kind: str
    stacks: tuple[str, ...]
    norm: str
    attention: str
    query: str
    merge: str
    up: str
    act: str
    down: str

    def blocks(self, model):
        return [f"{x}.{i}" for x in self.stacks for i in range(len(model.get_submodule(x)))]


SUBJECTS = {
    "smollm2": Subject(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "AutoModelForCausalLM",
        ("model.layers",),
        *("input_layernorm", "self_attn", "self_attn.q_proj", "self_attn.o_proj"),
        *("mlp.up_proj", "mlp.act_fn", "mlp.down_proj"),
    ),
    "gpt2": Subject(
        "openai-community/gpt2",
        "AutoModelForCausalLM",
        ("transformer.h",),
        *("ln_1", "attn", "attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.act", "mlp.c_proj"),
    ),
    "dinov2": Subject(
        "facebook/dinov2-small",
        "AutoModel",
        ("encoder.layer",),
        *("norm1", "attention", "attention.q_proj", "attention.o_proj"),
        *("mlp.fc1", "mlp.activation_fn", "mlp.fc2"),
    ),
    "whisper": Subject(
        "openai/whisper-tiny",
        "AutoModelForSpeechSeq2Seq",
        ("model.encoder.layers", "model.decoder.layers"),
        *("self_attn_layer_norm", "self_attn", "self_attn.q_proj", "self_attn.out_proj"),
        *("fc1", "activation_fn", "fc2"),
    ),
}


def load(name, dtype, full_size=False):
    """The trained model with eager attention, and a batch of two inputs."""
    subject = SUBJECTS[name]
    kind = getattr(transformers, subject.kind)
    model = kind.from_pretrained(subject.source, dtype=dtype, attn_implementation="eager").eval()
    if name == "dinov2":
        from matplotlib import cbook, image

        photo = image.imread(cbook.get_sample_data("grace_hopper.jpg"))
        photo = torch.tensor(photo).permute(2, 0, 1)[None] / 64 - 1.8
        photo = F.interpolate(photo, 224 if full_size else PIXELS, mode="area")
        return model, {"pixel_values": torch.cat([photo, photo.mT]).to(dtype)}
    tokenizer = transformers.AutoTokenizer.from_pretrained(subject.source, padding_side="right")
    tokenizer.pad_token = tokenizer.eos_token
    text = [x * 30 for x in TEXT] if full_size else list(TEXT)
    length = 256 if full_size else TOKENS
    tokens = tokenizer(text, padding=True, truncation=True, max_length=length, return_tensors="pt")
    if name != "whisper":
        return model, dict(tokens)
    time = torch.arange(32_000) / 16_000
    sounds = [(torch.sin(hz * time * (6 + time)) * torch.sin(9 * time)).numpy() for hz in (99, 250)]
    extract = transformers.AutoFeatureExtractor.from_pretrained(subject.source)
    features = extract(sounds, sampling_rate=16_000, return_tensors="pt").input_features
    if not full_size:
        positions = model.model.encoder.embed_positions
        positions.weight.data = positions.weight.data[:AUDIO_POSITIONS].clone()
        model.config.max_source_positions = positions.num_embeddings = AUDIO_POSITIONS
        features = features[..., : 2 * AUDIO_POSITIONS]
    return model, {"input_features": features.to(dtype), "decoder_input_ids": tokens.input_ids}


def first_of(batch):
    return {name: x[:1] for name, x in batch.items() if name != "attention_mask"}


def twin(model, attention="sdpa"):
    """A copy that shares the weights."""
    made = copy.deepcopy(model, {id(x): x for x in model.parameters()})
    made.set_attn_implementation(attention)
    return made


class OneByOne(nn.Module):
    """Each input of the batch alone and without its padding, which is then filled with NaN."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, attention_mask=None, **batch):
        rows = []
        for i in range(len(next(iter(batch.values())))):
            real = slice(None) if attention_mask is None else attention_mask[i].bool()
            rows.append(self.inner(**{name: x[i, real][None] for name, x in batch.items()})[0][0])
        return nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=torch.nan)


class Cached(nn.Module):
    """A prompt, then the last tokens one at a time. `shift` puts those at wrong positions."""

    def __init__(self, inner, steps=4, shift=0):
        super().__init__()
        self.inner, self.steps, self.shift = inner, steps, shift

    def forward(self, input_ids=None, decoder_input_ids=None, **given):
        key = "input_ids" if decoder_input_ids is None else "decoder_input_ids"
        ids = input_ids if decoder_input_ids is None else decoder_input_ids
        start = ids.shape[1] - self.steps
        out = self.inner(**{key: ids[:, :start]}, **given, use_cache=True)
        logits, given = [out.logits], {"past_key_values": out.past_key_values}
        if decoder_input_ids is not None:
            given["encoder_outputs"] = (out.encoder_last_hidden_state,)
        for place in range(start, ids.shape[1]):
            position = {key.replace("input", "position"): torch.tensor([[place + self.shift]])}
            step = self.inner(**{key: ids[:, place : place + 1]}, **given, **position)
            logits.append(step.logits)
        return torch.cat(logits, 1)


def wide_inside(model, subject):
    """Each block computes in float32, or a float32 one in float64, and rounds what it returns."""
    made = copy.deepcopy(model)
    made.set_attn_implementation("sdpa")
    wide = torch.float64 if model.dtype == torch.float32 else torch.float32

    def cast(dtype, value):
        return tree_map_only(
            torch.Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, value
        )

    for name in subject.blocks(model):
        block = made.get_submodule(name).to(wide)
        block.register_forward_pre_hook(lambda _, *given: cast(wide, given), with_kwargs=True)
        block.register_forward_hook(lambda _, args, out: cast(model.dtype, out))
    return made


def compiled(model, subject, count):
    """Inductor on the last `count` blocks, or with None on the whole model."""
    made = twin(model)
    if count is None:
        return torch.compile(made)
    for name in subject.blocks(model)[-count:]:
        made.get_submodule(name).compile()
    return made


def sharded(model, subject, mesh):
    """Megatron's split of each MLP, with the queries and the attention's output split too."""
    from torch.distributed.tensor import Replicate
    from torch.distributed.tensor.parallel import (
        ColwiseParallel,
        RowwiseParallel,
        parallelize_module,
    )

    made = twin(model)
    for name in subject.blocks(model):
        block = made.get_submodule(name)
        plan = {
            subject.query: ColwiseParallel(output_layouts=Replicate()),
            subject.merge: RowwiseParallel(input_layouts=Replicate()),
            subject.up: ColwiseParallel(),
            subject.down: RowwiseParallel(),
        }
        if hasattr(getattr(block, "mlp", None), "gate_proj"):
            plan["mlp.gate_proj"] = ColwiseParallel()
        for part in plan:
            # GPT-2's Conv1D is a Linear with its weight transposed.
            if not isinstance(old := block.get_submodule(part), nn.Linear):
                new = nn.Linear(*old.weight.shape, device="meta")
                new.weight, new.bias = nn.Parameter(old.weight.T.contiguous()), old.bias
                block.set_submodule(part, new)
        parallelize_module(block, mesh, plan)
    return made


def through_onnx(model, inputs):
    """Each module's first output, as ONNX Runtime computes it from the exported model."""
    import onnxruntime

    made, kept = twin(model, "eager"), {}
    calls = tolmodel.record(made, kwargs=inputs)
    names = [x for x, _ in made.named_modules() if x in calls and f"{x}#1" not in calls]

    def keep(name, module, args, out):
        kept[name] = out if isinstance(out, torch.Tensor) else out[0]

    for name in names:
        made.get_submodule(name).register_forward_hook(partial(keep, name))

    class Exported(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = made

        def forward(self, *given):
            given = dict(zip(inputs, given, strict=True))
            # With no mask, transformers looks for packed sequences, by an op that does not export.
            for key in [key for key in given if key.endswith("input_ids")]:
                mask = key.replace("input_ids", "attention_mask")
                given |= {mask: torch.ones_like(given[key]), "use_cache": False}
            self.inner(**given)
            return tuple(kept.pop(name) for name in names)

    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        file, given = io.BytesIO(), tuple(inputs.values())
        torch.onnx.export(Exported().eval(), given, file, input_names=list(inputs), dynamo=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
    session = onnxruntime.InferenceSession(file.getvalue(), options, ["CPUExecutionProvider"])
    outputs = session.run(None, {name: x.numpy() for name, x in inputs.items()})
    return dict(zip(names, outputs, strict=True))


def _after(function):
    def plant(module):
        module.register_forward_hook(lambda _, args, out: function(args[0], out))

    return plant


def _scaling(factor):
    return lambda module: setattr(module, "scaling", module.scaling * factor)


def _int8_weights(module):
    step = module.weight.abs().max() / 127
    module.weight = nn.Parameter((module.weight / step).round() * step)


def _coarser(x):
    narrow = torch.float16 if x.dtype == torch.float32 else torch.float8_e4m3fn
    return x.clamp(-torch.finfo(narrow).max, torch.finfo(narrow).max).to(narrow).to(x.dtype)


def _skip(module):
    module.forward = lambda x, *args, **kwargs: x


_GAIN = _after(lambda x, y: y * 1.02)
# The field of Subject that names the module (None: the block), and how the fault is planted.
# The gross ones come last, so that the others meet a model's usual activations.
FAULTS = {
    "2% gain in a norm": ("norm", _GAIN),
    "2% gain in the queries": ("query", _GAIN),
    "2% gain in attention's output": ("merge", _GAIN),
    "2% gain in an activation": ("act", _GAIN),
    "2% gain in an MLP's output": ("down", _GAIN),
    "2% gain in a block": (None, _GAIN),
    "attention scale 5% off": ("attention", _scaling(1.05)),
    "activation through fp8 (float32: fp16)": ("act", _after(lambda x, y: _coarser(y))),
    "weights through int8": ("up", _int8_weights),
    "last row stale": ("down", _after(lambda x, y: torch.cat([y[:, :-1], y[:, -2:-1]], 1))),
    "ReLU for the activation": ("act", _after(lambda x, y: x.relu())),
    "a skipped layer": (None, _skip),
}


def planted(model, subject, faults):
    """`faults` maps each to a block. Returns the candidate, and each fault's module."""
    made, places = twin(model), {}
    for fault, block in faults.items():
        role, plant = FAULTS[fault]
        places[fault] = f"{block}.{getattr(subject, role)}" if role else block
        plant(made.get_submodule(places[fault]))
    return made, places
