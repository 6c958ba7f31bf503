"""Faults that hide from one friendly input, planted in Liger's and fla's Triton kernels.

Each kernel's faults are sorted by name and dealt in turn to the design half and the held-out one.
The rule and the names were fixed before any was swept.
"""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from fla.modules.norm.l2norm import l2norm
from fla.ops import attn, hgrn
from liger_kernel.transformers import functional as liger

from benchmarks.third_party import liger_kernels as names
from benchmarks.third_party.cases import BF16, DESIGN, FP16, FP32, HELD_OUT, in_float32
from benchmarks.third_party.faults import Fault
from benchmarks.third_party.liger_kernels import back

EPS, DTYPES = 1e-6, [BF16, FP16, FP32]
ROWS = {"m": range(1, 19), "n": range(1, 601), "dtype": DTYPES}


@dataclass(frozen=True)
class Target:
    """`friendly` has the sizes of the one check that every fault must pass."""

    name: str
    kernel: Any
    fn: Any
    make: Any
    faults: list[Fault]
    sizes: dict[str, Any] = field(default_factory=ROWS.copy)
    friendly: dict[str, Any] = field(default_factory=lambda: {"m": 8, "n": 64, "dtype": BF16})
    options: dict[str, Any] = field(default_factory=lambda: {"gradients": True})
    keep: tuple[int, ...] = ()

    def half(self, which):
        return sorted(self.faults, key=lambda x: x.name)[(DESIGN, HELD_OUT).index(which) :: 2]


def edit(name, where, old, new):
    return Fault(name, BF16, where, old, new)


def stale(key, value):
    """Source text for a value that is made once for each key, and then reused."""
    return f"globals().setdefault('_cache', {{}}).setdefault(({key}), {value})"


def misread(name, position, view):
    """The launcher is handed `view` of that argument, as where it takes its layout for granted."""

    def wrap(kernel):
        return lambda *args: kernel(*(view(x) if i == position else x for i, x in enumerate(args)))

    return Fault(name, BF16, wrap=wrap)


def as_contiguous(x):
    return x.as_strided(x.shape, torch.empty(x.shape).stride())


def without_offset(x):
    return x.as_strided(x.shape, x.stride(), x.storage_offset() // 8 * 8)


def normal(*shapes):
    def make(m, n, dtype):
        return [torch.randn([{"m": m, "n": n}[axis] for axis in x]).to(dtype) for x in shapes]

    return make


def logits(m, n, dtype):
    """A later row is ignored."""
    labels = torch.randint(n, (m,)).masked_fill(torch.arange(m) % 4 == 3, -100)
    return torch.randn(m, n).to(dtype), labels


def cross_entropy(x, labels):
    """Liger's own copy of such an input loses `requires_grad`, and its gradient is then wrong.
    That would fail every sweep, whatever was planted."""
    x = x if x.stride(-1) == 1 else x.contiguous()
    return liger.liger_cross_entropy(x, labels, label_smoothing=0.1)


def rope_inputs(batch, tokens, heads, width, dtype):
    angles = torch.rand(batch, tokens, width // 2).mul(6).repeat(1, 1, 2)
    q, k = (torch.randn(batch, count, tokens, width) for count in (heads, 2))
    return [x.to(dtype) for x in (q, k, angles.cos(), angles.sin())]


def attention_inputs(batch, tokens, groups, width, dtype):
    return [torch.randn(batch, tokens, n, width).to(dtype) for n in (2 * groups, 2, 2)]


def causal_attention(*args):
    q, k, v = (x.transpose(1, 2) for x in args)
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2)


def scan_inputs(batch, tokens, n, dtype):
    x = torch.randn(batch, tokens, n)
    return x.to(dtype), F.logsigmoid(torch.randn_like(x)).to(dtype)


def scan(x, gates):
    states = [torch.zeros_like(x[:, 0])]
    for value, gate in zip(x.unbind(1), gates.unbind(1), strict=True):
        states.append(gate.exp() * states[-1] + value)
    return torch.stack(states[1:], 1)


SOFTMAX, RMS, LAYER, ENTROPY = names.SOFTMAX, names.RMS, names.LAYER, names.ENTROPY
SWIGLU, GEGLU, ROPE = names.SWIGLU, names.GEGLU, names.ROPE
OPS = "liger_kernel.ops"
L2 = "fla.modules.norm.l2norm:l2norm_fwd_kernel"
FLASH = "fla.ops.attn.parallel:parallel_attn_fwd_kernel"
HGRN = "fla.ops.hgrn.fused_recurrent:fused_recurrent_hgrn_fwd_kernel"

# fmt: off
TARGETS = [
    Target("softmax", liger.liger_softmax, partial(F.softmax, dim=-1), normal("mn"), [
        edit("padding counts as zeros", SOFTMAX, "-float('inf')", "0.0"),
        edit("padding is -1e4", SOFTMAX, "-float('inf')", "-10000.0"),
        edit("no maximum is subtracted", SOFTMAX, "x - m", "x.to(tl.float32)"),
        edit("the maximum starts at 0", SOFTMAX, "tl.max(x, axis=0)",
             "tl.maximum(tl.max(x, axis=0), 0.0)"),
        edit("the maximum is of the first 64", SOFTMAX, "tl.max(x, axis=0)",
             "tl.max(tl.where(offs < 64, x, -float('inf')), axis=0)"),
        edit("logits are clamped to 50", SOFTMAX, "m = tl.max(",
             "x = tl.minimum(x.to(tl.float32), 50.0); m = tl.max("),
        edit("the block is capped at 512", f"{OPS}.softmax:_softmax_forward",
             "BLOCK_SIZE=BLOCK_SIZE", "BLOCK_SIZE=min(BLOCK_SIZE, 512)"),
        edit("backward takes rows to be even", back(SOFTMAX), "row_id * dy_stride",
             "row_id * (n_cols // 2 * 2)"),
        edit("the output buffer is reused", f"{OPS}.softmax:_softmax_forward",
             "torch.empty_like(x2d)", stale("x2d.shape, x.dtype", "torch.empty_like(x2d)")),
        misread("strides are ignored", 0, as_contiguous),
    ]),
    Target("rms_norm", partial(liger.liger_rms_norm, eps=EPS, in_place=False), names.llama_norm,
           normal("mn", "n"), [
        edit("the mean is over the block", RMS, "/ n_cols", "/ BLOCK_SIZE"),
        edit("eps is 1e-5", RMS, "+ eps)", "+ 10 * eps)"),
        edit("eps is outside the root", RMS, "rsqrt(mean_square + eps)",
             "1 / (tl.sqrt(mean_square) + eps)"),
        edit("eps is a floor", RMS, "mean_square + eps", "tl.maximum(mean_square, eps)"),
        edit("squares are in the input's format", RMS, "X_row * X_row",
             "(X_row * X_row).to(X_row_dtype).to(tl.float32)"),
        edit("rstd is saved in fp16", RMS, "(rstd_base, rstd)", "(rstd_base, rstd.to(tl.float16))"),
        edit("backward stops at 16 rows", back(RMS), "rows_per_program, n_rows)",
             "16, n_rows)"),
        edit("backward's mean is over the block", back(RMS), "1 / n_cols", "1 / BLOCK_SIZE"),
        edit("the weight is cached by address", f"{OPS}.rms_norm:rms_norm_forward",
             "shape = X.shape\n", "shape = X.shape; W = "
             + stale("W.data_ptr(), W.shape, W.dtype", "(W.clone(), W)") + "[0]\n"),
        edit("the saved rstd is shared", f"{OPS}.rms_norm:rms_norm_forward",
             "torch.empty(n_rows, dtype=rstd_dtype, device=X.device)",
             stale("n_rows", "torch.empty(n_rows)")),
        misread("the weight's stride is ignored", 1, as_contiguous),
    ]),
    Target("layer_norm", partial(liger.liger_layer_norm, eps=EPS),
           lambda x, w, b: F.layer_norm(x, w.shape, w, b, EPS), normal("mn", "n", "n"), [
        edit("padding counts in the variance", LAYER, "tl.where(mask, X_centered, 0.0)",
             "X_centered"),
        edit("the variance is from the mean square", LAYER,
             "tl.sum(X_centered_masked * X_centered_masked, axis=0) / n_cols",
             "tl.sum(X_f32 * X_f32, axis=0) / n_cols - mean * mean"),
        edit("there is no eps", LAYER, " + tl.cast(eps, tl.float32)", ""),
        edit("the mean is saved in 16 bits", LAYER, "(row_Mean_ptr, mean)",
             "(row_Mean_ptr, mean.to(tl.float16))"),
        edit("the sum is in fp16", LAYER, "tl.sum(X_f32, axis=0)",
             "tl.sum(X_f32, axis=0).to(tl.float16).to(tl.float32)"),
        edit("backward drops an odd last row", back(LAYER), "rows_per_program, n_rows)",
             "rows_per_program, n_rows // 2 * 2)"),
        edit("backward reads past the row", back(LAYER), "(row_X_ptr + cols, mask=mask, other=0.0)",
             "(row_X_ptr + cols)"),
        edit("backward's mean is over the block", back(LAYER), "(wdy, axis=0) / n_cols",
             "(wdy, axis=0) / BLOCK_SIZE"),
        edit("the bias's gradient is never cleared", f"{OPS}.layer_norm:layer_norm_backward",
             "_DB.sum(dim=0).to(B.dtype)",
             stale("n_cols", "torch.zeros(n_cols)") + ".add_(_DB[0]).to(B.dtype, copy=True)"),
        misread("the input is taken to be aligned", 0, without_offset),
    ]),
    Target("swiglu", liger.liger_swiglu, lambda a, b: F.silu(a) * b, normal("mn", "mn"), [
        edit("the sigmoid is e / (1 + e)", SWIGLU, "silu(a_row)",
             "(a_row * tl.exp(a_row) / (1 + tl.exp(a_row)))"),
        edit("the gate is clamped to 7", SWIGLU, "silu(a_row)", "silu(tl.minimum(a_row, 7.0))"),
        edit("the gate passes through fp16", SWIGLU, "silu(a_row)", "silu(a_row.to(tl.float16)"
             ".to(tl.float32))"),
        edit("the tail of a vector of 4 is dropped", SWIGLU, "< n_cols", "< n_cols // 4 * 4"),
        edit("backward divides by the gate", back(SWIGLU), "+ sig_a)", "+ silu_a / a_row)"),
        edit("backward's rows wrap at 16", back(SWIGLU), "dc_ptr += program_id",
             "dc_ptr += program_id % 16"),
        misread("the second argument's strides are ignored", 1, as_contiguous),
    ]),
    Target("geglu", liger.liger_geglu, lambda a, b: F.gelu(a, approximate="tanh") * b,
           normal("mn", "mn"), [
        edit("tanh is (e - 1) / (e + 1)", GEGLU, "tanh(tanh_arg)",
             "(tl.exp(2 * tanh_arg) - 1) / (tl.exp(2 * tanh_arg) + 1)"),
        edit("tanh's argument is clamped to 4", GEGLU, "tanh(tanh_arg)",
             "tanh(tl.maximum(tl.minimum(tanh_arg, 4.0), -4.0))"),
        edit("the product is stored through bf16", GEGLU, "col_offsets, c_row",
             "col_offsets, c_row.to(tl.bfloat16)"),
        edit("backward squares in fp16", back(GEGLU), "3 * 0.044715 * a_row * a_row",
             "3 * 0.044715 * (a_row * a_row).to(tl.float16).to(tl.float32)"),
        edit("backward recovers gelu by dividing", back(GEGLU), "dc_row.cast(tl.float32) * geglu_a",
             "dc_row.cast(tl.float32) * (geglu_a * b_row) / b_row"),
        edit("the block is rounded down", f"{OPS}.geglu:geglu_forward",
             "calculate_settings(n_cols)", "calculate_settings(max(n_cols - 1, 1))"),
    ]),
    Target("cross_entropy", cross_entropy, partial(F.cross_entropy, label_smoothing=0.1), logits, [
        edit("the running maximum starts at 0", ENTROPY, "m = float('-inf')", "m = 0.0"),
        edit("smoothing is spread over the block", ENTROPY, "smoothing / n_cols",
             "smoothing / BLOCK_SIZE"),
        edit("padding counts as zeros", ENTROPY, "other=float('-inf')", "other=0.0"),
        edit("class 0 is ignored", ENTROPY, "y == ignore_index", "y <= 0"),
        edit("the target is found by its value", ENTROPY, "X_offsets != y",
             "(X_offsets != y) & ((X_block != ori_X_y) | (X_block != m_new))"),
        edit("ignored rows are multiplied by zero", ENTROPY, "X_ptr + X_offsets, 0.0,",
             "X_ptr + X_offsets, 0.0 * tl.exp(tl.load(X_ptr).to(tl.float32)),"),
        edit("the row stride is the width", f"{OPS}.cross_entropy:cross_entropy_forward",
             "X_stride=_input.stride(-2)", "X_stride=V"),
        misread("the labels' stride is ignored", 1, as_contiguous),
    ], options={"gradients": True, "scratch": 0}),
    Target("rope", liger.liger_rope,
           lambda q, k, cos, sin: names.rope(q, k, cos[:, None], sin[:, None]), rope_inputs, [
        edit("every batch takes the first's angles", ROPE, "pid // sl", "0"),
        edit("the halves are split at the padded width", ROPE, "q_offsets + rd // 2",
             "q_offsets + pad_rd // 2 - (pad_rd - rd) // 4"),
        edit("keys take the queries' count of heads", ROPE, "[:, None] < n_kh",
             "[:, None] < min(n_kh, n_qh)"),
        edit("heads are padded down", f"{OPS}.rope:rope_forward", "next_power_of_2(n_q_head)",
             "next_power_of_2(n_q_head // 2 + 1)"),
        edit("the angles are not made contiguous", f"{OPS}.rope:rope_forward",
             "cos.contiguous()", "cos"),
        edit("the angles are cached by shape", f"{OPS}.rope:rope_forward", "sin.contiguous()",
             stale("sin.shape, sin.dtype", "sin.clone().contiguous()")),
    ], {"batch": range(1, 3), "tokens": range(1, 6), "heads": range(1, 7),
        "width": range(8, 65, 8), "dtype": DTYPES},
        {"batch": 1, "tokens": 4, "heads": 2, "width": 32, "dtype": BF16},
        {"scratch": (0, 1)}, keep=(2, 3)),
    Target("l2norm", l2norm, in_float32(lambda x: x * (x.square().sum(-1, True) + EPS).rsqrt()),
           normal("mn"), [
        edit("there is no eps", L2, " + eps", ""),
        edit("padding counts as ones", L2, "other=0.0", "other=1.0"),
        edit("rows are masked by multiplying", L2, "b_y = b_x * b_rstd[:, None]",
             "b_y = b_x * b_rstd[:, None] + 0 * tl.sum(b_x)"),
        edit("the last partial block of rows is dropped", "fla.modules.norm.l2norm:l2norm_fwd",
             "triton.cdiv(T, meta['BT'])", "max(T // meta['BT'], 1)"),
        edit("the kernel for long rows has no eps", f"{L2}_row", " + eps", ""),
        misread("the input is not made contiguous", 0, as_contiguous),
    ]),
    Target("attention", attn.parallel_attn, in_float32(causal_attention), attention_inputs, [
        edit("the output is not rescaled", FLASH, "b_o * b_r[:, None]", "b_o"),
        edit("the mask is -1e4", FLASH, "tl.where(m_s, b_s, float('-inf'))",
             "tl.where(m_s, b_s, -10000.0)"),
        edit("the running maximum starts at 0", FLASH, "tl.full([BT], float('-inf')",
             "tl.full([BT], 0.0"),
        edit("grouped heads are interleaved", FLASH, "i_hq // G", "i_hq % H"),
        edit("keys of every batch are the first's", FLASH, "k + (bos * H + i_h)", "k + i_h"),
        edit("scores pass through fp16", FLASH, "tl.dot(b_q, b_k)",
             "tl.dot(b_q, b_k).to(tl.float16).to(tl.float32)"),
        edit("the scale is for the padded width", FLASH, "* scale *", "* BK ** -0.5 *"),
    ], {"batch": range(1, 3), "tokens": range(1, 141), "groups": range(1, 3),
        "width": range(16, 49, 8), "dtype": DTYPES},
        {"batch": 1, "tokens": 32, "groups": 1, "width": 32, "dtype": BF16}, {}),
    Target("hgrn", lambda x, g: hgrn.fused_recurrent_hgrn(x, g)[0], in_float32(scan), scan_inputs, [
        edit("later blocks of channels start at 0", HGRN, "p_g = g + bos * D + o_d",
             "p_g = g + bos * D + o_d % 64"),
        edit("sequences start at the batch's index", HGRN, "(i_n * T, i_n * T + T)",
             "(i_n, i_n + T)"),
        edit("the state is kept in fp16", HGRN, "exp(b_g) * b_h + b_x",
             "(exp(b_g) * b_h + b_x).to(tl.float16).to(tl.float32)"),
        misread("the gates' strides are ignored", 1, as_contiguous),
    ], {"batch": range(1, 3), "tokens": range(1, 6), "n": range(1, 81), "dtype": DTYPES},
        {"batch": 1, "tokens": 4, "n": 64, "dtype": BF16}, {}, keep=(1,)),
]
# fmt: on
