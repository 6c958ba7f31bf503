from dataclasses import replace

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch

import tolmodel
from tolmodel import bf16, blocked, fp16, fp32, fp64, probe, tf32
from tolmodel.describe.kernel import Kernel
from tolmodel.empirical import emulation, tensor_core
from tolmodel.formats import as_float64, as_format
from tolmodel.platforms import hardware

BF16 = ml_dtypes.bfloat16


def index_add(x):
    index = torch.arange(len(x)).repeat_interleave(x.shape[1])
    return x.new_zeros(len(x)).index_add_(0, index, x.flatten())


def jax_scatter(x):
    index = np.arange(len(x)).repeat(x.shape[1])
    return jnp.zeros(len(x), x.dtype).at[index].add(x.ravel())


@pytest.mark.parametrize(
    ("fn", "dtype", "op", "accumulator", "order"),
    [
        (lambda x: x.sum(-1), "bf16", "sum", fp32, "any"),
        (lambda x: x.mean(-1), torch.float16, "mean", fp32, "any"),
        (lambda x: x.cumsum(-1), "bf16", "cumsum", fp32, "sequential"),
        (lambda x: x.cumsum(-1), "fp32", "cumsum", fp64, "sequential"),
        (lambda a, b: torch.stack(list(map(torch.dot, a, b))), "bf16", "dot", fp32, None),
        (torch.mm, "bf16", "matmul", fp32, None),
        (torch.bmm, "fp32", "bmm", fp32, None),
        (torch.nn.functional.linear, "fp16", "linear", fp32, None),
        (index_add, "bf16", "index_add", bf16, "sequential"),
        (lambda x: x.sum(-1), BF16, "sum", bf16, "sequential"),
        (lambda x: x.sum(-1), np.float16, "sum", fp32, "any"),
        (lambda x: x.T.copy().sum(0), np.float16, "sum", fp16, "sequential"),
        (lambda x: jnp.sum(x, -1), jnp.bfloat16, "sum", fp32, None),
        (jnp.dot, jnp.bfloat16, "matmul", fp32, None),
        (lambda x: jnp.cumsum(x, -1), jnp.bfloat16, "cumsum", bf16, None),
        (jax_scatter, jnp.bfloat16, "scatter_add", bf16, "sequential"),
    ],
)
def test_tells_wide_library_kernels_from_narrow(fn, dtype, op, accumulator, order):
    found = probe(fn, dtype, op=op, n=128)
    assert found.get("reduce_dtype", found["accum_dtype"]) == accumulator
    assert found["accum_rounding"] == "nearest"
    assert found["out_dtype"] == as_format(dtype)
    assert order in (None, found["order"])


def test_finds_the_partial_sums_of_torchs_whole_tensor_sum():
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        found = probe(lambda x: torch.stack([row.sum() for row in x]), "bf16", n=2**15 + 2)
    finally:
        torch.set_num_threads(threads)
    assert (found["accum_dtype"], found["split_k"], found["reduce_dtype"]) == (fp32, 2, bf16)


@pytest.mark.parametrize(
    "changes",
    [
        {"order": "tree"},
        {"order": blocked(12)},
        {"order": "sequential", "rounding": "truncate"},
        {"order": "tree", "rounding": "stochastic"},
        {"order": "sequential", "accum_dtype": bf16, "accum_rounding": "truncate"},
        {"order": "tree", "accum_dtype": bf16, "accum_rounding": "stochastic"},
        {"order": "sequential", "split_k": 4, "reduce_dtype": bf16},
    ],
    ids=str,
)
def test_recovers_a_described_kernel(changes):
    kernel, rng = replace(Kernel(bf16, fp32, fp32), **changes), np.random.default_rng(0)

    def fn(x):
        total = emulation.reduce(as_float64(x), kernel, rng)
        return bf16.round(total, kernel.rounding, rng).astype(BF16)

    found = probe(fn, BF16, n=64)
    assert changes.items() <= dict(found).items()
    assert str(changes["order"]) in found.explain()


@pytest.mark.parametrize(
    ("gpu", "dtype", "fast"),
    [
        ("v100", np.float16, False),
        ("a100", BF16, False),
        ("h100", np.float16, False),
        ("mi300", BF16, False),
        ("a100", np.float32, False),
        ("ada", ml_dtypes.float8_e5m2, False),
        ("h100", ml_dtypes.float8_e4m3fn, False),
        ("h100", ml_dtypes.float8_e4m3fn, True),
        ("b200", ml_dtypes.float8_e4m3fn, False),
    ],
)
def test_recovers_the_hardware_table_from_the_emulator(gpu, dtype, fast):
    fmt = tf32 if dtype == np.float32 else as_format(dtype)
    core, kernel = hardware.tensor_core(gpu, fmt), Kernel(fp32, fp32, fp32, fast_accum=fast)

    def fn(a, b):
        a, b = (fmt.round(as_float64(x), "truncate") for x in (a, b))
        return tensor_core.reduce(a, b, (fmt, fmt), kernel, core).astype(np.float32)

    found = probe(fn, dtype, op="dot", n=256)
    assert found.tensor_core == core
    assert found["hardware"] == gpu
    assert found.get("fast_accum", False) == fast
    assert found.get("input_rounding") == ("truncate" if fmt == tf32 else None)


@pytest.mark.filterwarnings("ignore::tolmodel.ToleranceWarning")
def test_the_findings_give_a_pair_that_the_kernel_passes():
    sizes = {"n": 64, "numel": 1024, "reference": "exact"}
    probed = tolmodel.recommend("sum", "bf16", **sizes, **probe(index_add, "bf16", n=64))
    assert tolmodel.verify(probed, kernel=index_add, trials=4).passed
    assumed = tolmodel.recommend("sum", "bf16", **sizes)
    assert not tolmodel.verify(assumed, kernel=index_add, trials=4).passed


@pytest.mark.parametrize(
    ("fn", "arguments", "message"),
    [
        (lambda x: x.sum(), {}, "must return an array of shape"),
        (lambda x: x.amax(-1), {}, "does not compute"),
        (torch.sum, {"op": "summ"}, "Did you mean 'sum'"),
        (torch.sum, {"n": 2}, "from 4 to"),
        (lambda x: x.mean(-1), {"op": "mean", "n": 100}, "power of two"),
        (torch.dot, {"op": "dot"}, r"shape \(64, 1024\).*it raised: 1D tensors"),
        (lambda a, b: (a * b).sum(-1), {"op": "dot"}, "rounds each product"),
    ],
)
def test_bad_input_is_named(fn, arguments, message):
    with pytest.raises(ValueError, match=message):
        probe(fn, "bf16", **arguments)


def test_a_cast_to_bf16_is_not_taken_for_tf32():
    with pytest.raises(ValueError, match="fewer bits than TF32"):
        probe(lambda a, b: a.bfloat16().float() @ b.bfloat16().float(), "fp32", op="matmul", k=16)
