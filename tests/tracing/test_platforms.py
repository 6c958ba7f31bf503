"""Traced pairs against emulated matrix units, torch's flags, and other libraries' real ops."""

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import tolmodel
from benchmarks.functions import used
from tolmodel import recommend, recommend_for
from tolmodel.describe.kernel import build_kernel
from tolmodel.empirical import tensor_core as unit
from tolmodel.formats import as_format, fp32, tf32
from tolmodel.platforms.hardware import tensor_core

pytestmark = pytest.mark.usefixtures("simulation_alone")
bf16, e4m3 = torch.bfloat16, torch.float8_e4m3fn
EXACT = {"reference": "exact"}


def cut(x, fmt=tf32, rounding="truncate"):
    return torch.from_numpy(fmt.round(x.double().numpy(), rounding)).to(x)


def on_unit(a, b, fmt, hardware, **options):
    kernel = build_kernel(fmt, {"hardware": hardware, "out_dtype": fp32, **options}, {})
    left, right = np.broadcast_arrays(a.double().numpy()[:, None], b.double().numpy().T)
    return torch.from_numpy(
        unit.reduce(left, right, (fmt, fmt), kernel, tensor_core(hardware, fmt))
    )


@pytest.mark.parametrize(
    ("options", "fmt", "rounding"),
    [
        ({"input_precision": "tf32"}, tf32, "truncate"),
        ({"input_precision": "tf32", "input_rounding": "nearest"}, tf32, "nearest"),
        ({"input_precision": "bf16"}, tolmodel.bf16, "nearest"),
        ({"library": "jax"}, tf32, "nearest"),
        ({"library": "triton", "hardware": "NVIDIA H100 80GB HBM3"}, tf32, "truncate"),
        ({"hardware": "tpu"}, tolmodel.bf16, "nearest"),
    ],
)
def test_case_5_products_whose_operands_are_cut(options, fmt, rounding):
    def fn(a, b, each=lambda x: x):
        return each((each(a) @ each(b)).tanh()) @ each(b).T

    a, b = torch.randn(128, 512), torch.randn(512, 128) / 22
    actual, exact = fn(a, b, lambda x: cut(x, fmt, rounding)), fn(a.double(), b.double())
    assert 0.2 < used(actual, exact, *recommend_for(fn, a, b, **EXACT, **options)) <= 1


def test_an_undescribed_product_names_the_argument_for_tf32():
    a = torch.randn(32, 32)
    tol = recommend_for(torch.mm, a, a, **EXACT)
    assert used(cut(a) @ cut(a), a.double() @ a.double(), *tol) > 10
    assert "input_precision='tf32'" in tol.explain(full=True)


def test_equal_operands_are_cut_alike():
    a = torch.full((8, 1024), 1 + 0.49 * tf32.eps)
    tol = recommend_for(torch.mm, a, a.T, input_precision="tf32", input_rounding="nearest", **EXACT)
    assert 0.1 < used(torch.full((8, 8), 1024.0), a.double() @ a.double().T, *tol) <= 1


def test_flags_are_read_as_each_op_runs():
    x, w, flags = torch.randn(1, 8, 8, 8), torch.randn(8, 8, 3, 3), torch.backends.cuda.matmul

    def fn(x, w):
        before, flags.allow_tf32 = flags.allow_tf32, True
        first = x @ x
        flags.allow_tf32 = before
        with torch.backends.cudnn.flags(allow_tf32=False):
            third = F.conv2d(x, w)
        return first, x @ x, third, F.conv2d(x, w)

    def cuts(**options):
        return [tol.atol > 1e-3 for tol in recommend_for(fn, x, w, **options)]

    assert cuts(hardware="sm_80") == [True, False, False, True]
    assert cuts(hardware=torch.device("cpu")) == cuts(input_precision="ieee") == [False] * 4


@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize("draw", [torch.randn, torch.rand])
def test_an_fp8_unit_keeps_13_bits(fast, draw):
    a, b, one = draw(16, 2048).to(e4m3), draw(16, 2048).to(e4m3).T, torch.ones(())

    def fn(a, b):
        return torch._scaled_mm(a, b, one, one, out_dtype=torch.float32, use_fast_accum=fast)

    actual, exact = on_unit(a, b, as_format(e4m3), "h100", fast_accum=fast), a.double() @ b.double()
    assert 0.02 < used(actual, exact, *recommend_for(fn, a, b, hardware="h100", **EXACT)) <= 1
    assert used(actual, exact, *recommend_for(fn, a, b, hardware="cpu", **EXACT)) > 1


@pytest.mark.parametrize(
    ("hardware", "scale", "draw"),
    [("mi200", 1e-3, torch.randn), ("a100", 1e-6, torch.randn), ("v100", 1e-6, torch.rand)],
)
def test_subnormal_operands(hardware, scale, draw):
    a, b = (draw(32, 256) * scale).half(), (draw(256, 32) * torch.randn(256, 32).exp()).half()

    def fn(a, b):
        return torch.ops.aten.mm.dtype(a, b, torch.float32)

    actual, exact = on_unit(a, b, tolmodel.fp16, hardware), a.double() @ b.double()
    assert 0.03 < used(actual, exact, *recommend_for(fn, a, b, hardware=hardware, **EXACT)) <= 1


def test_float32_attention_as_three_tf32_products():
    def product(a, b):
        (a, a_low), (b, b_low) = ((cut(x), cut(x - cut(x))) for x in (a, b))
        # The three products of each group of four terms, one after another.
        left = torch.stack([x.unflatten(1, (-1, 4)) for x in (a_low, a, a)], 2).flatten(1)
        right = torch.stack([x.unflatten(0, (-1, 4)) for x in (b, b_low, b)], 1).flatten(0, 2)
        return on_unit(left, right, tf32, "a100").float()

    q, k, v = torch.randn(16, 64), torch.randn(512, 64), torch.randn(512, 16) + 1
    v = v.repeat(1, 4)
    scores = product(q, k.T) / 8
    weights = (scores - scores.amax(1, keepdim=True)).exp()
    actual = product(weights, v) / weights.sum(1, keepdim=True)
    args, fn = [x[None, None] for x in (q, k, v)], F.scaled_dot_product_attention
    exact = fn(*(x.double() for x in args))
    assert 0.1 < used(actual, exact, *recommend_for(fn, *args, hardware="a100", **EXACT)) <= 1


def test_a_gpus_16_bit_scan_is_that_of_recommend():
    x = torch.randn(32, 1024).to(bf16)
    tols = [
        recommend("cumsum", inputs=x, dim=-1, hardware="h100", **EXACT),
        recommend_for(lambda x: x.cumsum(-1), x, hardware="h100", **EXACT),
    ]
    size = float(x.double().cumsum(-1).abs().mean())
    named, traced = (tol.atol + tol.rtol * size for tol in tols)
    assert 0.5 < traced / named < 2


@pytest.mark.parametrize("name", ["cumsum", "softmax", "log_softmax", "gelu", "silu", "sigmoid"])
def test_jaxs_16_bit_ops_pass(name):
    jax = pytest.importorskip("jax")
    fn, theirs = {
        "cumsum": (lambda x: x.cumsum(-1), lambda x: x.cumsum(-1)),
        "softmax": (lambda x: x.softmax(-1), jax.nn.softmax),
        "log_softmax": (lambda x: x.log_softmax(-1), jax.nn.log_softmax),
        "gelu": (lambda x: F.gelu(x, approximate="tanh"), jax.nn.gelu),
    }.get(name) or (getattr(F, name), getattr(jax.nn, name))
    x = (torch.randn(32, 1000) * 3).to(bf16)
    actual = torch.tensor(np.float32(theirs(jax.numpy.asarray(x.float().numpy(), "bfloat16"))))
    assert 0.03 < used(actual, fn(x.double()), *recommend_for(fn, x, library="jax", **EXACT)) <= 1


def test_numpys_narrow_sum_passes():
    x = torch.randn(300, 256).to(bf16)
    actual = torch.tensor(np.float32(x.float().numpy().astype(ml_dtypes.bfloat16).sum(0)))
    tol = recommend_for(lambda x: x.sum(0), x, library="numpy", **EXACT)
    assert 0.1 < used(actual, x.double().sum(0), *tol) <= 1
