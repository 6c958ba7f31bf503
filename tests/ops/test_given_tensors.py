"""The promise holds for the test's own values, in every order that "any" covers."""

import pickle
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tolmodel import ToleranceWarning, bf16, blocked, fp32, recommend, tf32
from tolmodel.empirical import emulation
from tolmodel.empirical import tensor_core as matrix_unit
from tolmodel.formats import as_float64
from tolmodel.platforms.hardware import tensor_core

pytestmark = pytest.mark.filterwarnings("ignore::tolmodel.ToleranceWarning")

KINDS = {
    "normal": lambda x, u: x,
    "one-signed": lambda x, u: u,
    "rows of different scale": lambda x, u: x * 10 ** (3 * u[:, :1] - 2),
    "outlier channel": lambda x, u: x * np.where(np.arange(x.shape[1]), 1, 300),
    "sorted": lambda x, u: np.sort(x),
    "constant": lambda x, u: np.ones_like(u) * u[:, :1],
    "masked": lambda x, u: x * (u < 0.3),
    "alternating": lambda x, u: u * (-1) ** np.arange(u.shape[1]),
    "one odd row": lambda x, u: np.where(np.arange(len(x))[:, None] == 17, 0.7, x),
}


def data(kind, shape, fmt, seed=0):
    rng = np.random.default_rng(seed)
    return fmt.round(KINDS[kind](rng.standard_normal(shape), rng.random(shape)))


def used(tol, actual, expected):
    actual, expected = as_float64(actual), as_float64(expected)
    return (np.abs(actual - expected) / (tol.atol + tol.rtol * np.abs(expected) + 1e-300)).max()


@pytest.mark.parametrize(("fmt", "shape"), [(bf16, (256, 128)), (fp32, (32, 8192))], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_sums_hold_in_every_order(kind, fmt, shape):
    x, index = data(kind, shape, fmt), np.arange(shape[1])
    tol = recommend("sum", fmt, inputs=x, accum_dtype=fmt, reference="exact")
    orders = [
        ("sequential", index),
        ("sequential", index[::-1]),
        ("sequential", np.roll(index, len(index) // 3)),
        ("sequential", np.random.default_rng(1).permutation(index)),
        ("tree", index),
        (blocked(len(index) // 4), index.reshape(-1, 4).T.ravel()),
    ]
    sums = (emulation.reduce(x[:, i], replace(tol.problem.kernel, order=o)) for o, i in orders)
    assert 0.07 < max(used(tol, total, x.sum(1)) for total in sums) <= 1


@pytest.mark.parametrize("noise", [0, 0.1])
@pytest.mark.parametrize("means", [[1.1, -0.7, -0.4], [0.3, 0, -0.9, 0.7, -0.1]], ids=len)
def test_a_stride_of_any_period_is_covered(means, noise):
    x = (means + noise * np.random.default_rng(0).normal(size=(4, 20_000, len(means)))).astype("f4")
    tol = recommend("sum", inputs=x.reshape(4, -1), reference="exact")
    by_channel = np.cumsum(x, axis=1)[:, -1].sum(1)
    assert 0.01 < used(tol, by_channel, x.sum((1, 2), dtype=np.float64)) <= 1


@pytest.mark.parametrize("kind", KINDS)
def test_products_hold_on_a_cpu_and_as_tf32(kind):
    a, b = (data(kind, (40, 256), fp32, seed) for seed in (0, 1))
    exact = (a @ b.T).ravel()
    plain = recommend("linear", fp32, inputs=(a, b), reference="exact")
    kernel = replace(plain.problem.kernel, order="sequential")
    assert (
        0.02 < used(plain, emulation.reduce((a[:, None] * b).reshape(-1, 256), kernel), exact) <= 1
    )

    cut = recommend("linear", fp32, inputs=(a, b), reference="exact", input_precision="tf32")
    shares = []
    for rounding in ("nearest", "truncate"):
        left, right = tf32.round(a, rounding)[:, None], tf32.round(b, rounding)
        found = matrix_unit.reduce(left, right, (tf32, tf32), kernel, tensor_core("a100", tf32))
        shares.append(used(cut, found.ravel(), exact))
    assert 0.05 < max(shares) <= 1


def tensor(*shape, seed=0):
    return torch.randn(
        *shape, generator=torch.Generator().manual_seed(seed + len(shape))
    ).bfloat16()


INDEX = torch.arange(300) ** 2 % 37
WINDOW = {"stride": 2, "padding": 1, "dilation": (1, 2)}


def grouped_conv(*inputs):
    return F.conv2d(*inputs, groups=2, **WINDOW)


def index_add(source):
    return source.new_zeros(37).index_add(0, INDEX, source)[INDEX.unique()]


def scatter_add(source):
    return source.new_zeros(2, 37).scatter_add(1, INDEX.expand(2, -1), source)[:, INDEX.unique()]


LAYOUTS = {
    "sum along a middle axis": ("sum", [tensor(4, 50, 6)], {"dim": 1}, lambda x: x.sum(1)),
    "mean over two axes": ("mean", [tensor(9, 5, 6)], {"dim": (0, 2)}, lambda x: x.mean((0, 2))),
    "sum of all": ("sum", [tensor(90, 5)], {"dim": None}, torch.sum),
    "a long row": ("sum", [tensor(300_000)], {}, torch.sum),
    "cumsum": ("cumsum", [tensor(70, 9)], {"dim": 0}, lambda x: x.cumsum(0)),
    "dot": ("dot", [tensor(500), tensor(500, seed=1)], {}, torch.dot),
    "matrix and vector": ("matmul", [tensor(30, 40), tensor(40)], {}, torch.matmul),
    "broadcast batches": ("matmul", [tensor(3, 1, 5, 40), tensor(2, 40, 6)], {}, torch.matmul),
    "many elements": ("mm", [tensor(1100, 16), tensor(16, 300)], {}, torch.mm),
    "linear": ("linear", [tensor(2, 9, 40), tensor(7, 40), tensor(7)], {}, F.linear),
    "conv": ("conv", [tensor(2, 6, 9, 9), tensor(4, 3, 3, 2), tensor(4)], WINDOW, grouped_conv),
    "ranks": ("all_reduce", [tensor(40, 9, seed=rank) for rank in range(5)], {}, lambda *x: sum(x)),
    "index_add": ("index_add", [tensor(300)], {"index": INDEX}, index_add),
    "scatter_add": ("scatter_add", [tensor(2, 300)], {"index": INDEX.expand(2, -1)}, scatter_add),
}  # fmt: skip


@pytest.mark.parametrize("name", LAYOUTS)
def test_layouts_follow_torch(name):
    op, inputs, options, function = LAYOUTS[name]
    exact = function(*(x.double() for x in inputs))
    tol = recommend(op, inputs=inputs, reference="exact", **options)
    assert tol.problem.numel == exact.numel()
    assert tol.analysis.distribution.mean_magnitude == pytest.approx(exact.abs().mean().item())
    assert used(tol, function(*inputs), exact) <= 1 < used(tol, 1.2 * exact, exact)


def test_every_kind_of_array_gives_one_pair_and_is_left_alone():
    x = tensor(64, 200).float()
    strided, leaf, before = x.T.contiguous().T, x.clone().requires_grad_(), x.clone()
    arrays = (x, strided, leaf, x.numpy(), jnp.asarray(x.numpy()))
    tols = [recommend("sum", inputs=array) for array in arrays]
    assert len({tuple(tol) for tol in tols}) == 1
    assert tuple(pickle.loads(pickle.dumps(tols[2]))) == tuple(tols[0])
    assert torch.equal(x, before)
    assert leaf.grad is None


def test_a_change_in_place_is_seen():
    x = tensor(64, 200).float()
    first = recommend("sum", inputs=x)
    assert recommend("sum", inputs=x.mul_(1024)).atol == pytest.approx(1024 * first.atol, rel=0.02)


@pytest.mark.parametrize("shape", [(0, 5), (5, 0)])
def test_empty_inputs_warn(shape):
    with pytest.warns(ToleranceWarning, match="empty"):
        assert recommend("sum", inputs=torch.zeros(shape)).atol == 0


@pytest.mark.parametrize(
    ("op", "description", "cause"),
    [
        ("sum", {"inputs": np.array([1.0, np.nan])}, "NaN"),
        ("sum", {"inputs": np.array([1.0, -np.inf])}, "infinity"),
        ("sum", {"inputs": np.array([1e6]), "dtype": "fp16"}, "overflows float16"),
        ("sum", {"inputs": np.arange(4)}, "integer"),
        ("sum", {"inputs": np.ones(4), "n": 5}, "contradicts"),
        ("sum", {"inputs": np.ones(4), "dim": 1}, "out of range"),
        ("linear", {"inputs": (np.ones((2, 3)), np.ones((3, 4)))}, r"\(n, k\)"),
        ("linear", {"inputs": (np.ones((2, 3)), np.ones((4, 3)), np.ones(3))}, "bias of shape"),
        ("index_add", {"inputs": (np.ones(2), np.arange(2), np.ones(2))}, "must be zeros"),
    ],
)
def test_bad_tensors_name_the_cause(op, description, cause):
    with pytest.raises(ValueError, match=cause):
        recommend(op, **description)


@pytest.mark.parametrize("biases", [[1000.0] * 8, [0.0] * 62 + [1e3, 1e6]], ids=len)
def test_an_accumulator_that_starts_at_the_bias_may_lose_the_terms(biases):
    rng, k, bias = np.random.default_rng(0), 16384, np.float32(biases)
    x, w = rng.random((len(bias) // 8, k), "f4") / k, rng.random((len(bias), k), "f4")
    tol = recommend("linear", inputs=(x, w, bias), reference="exact")
    terms = np.dstack([np.broadcast_to(bias, (len(x), len(w))), x[:, None] * w])
    assert 0.01 < used(tol, np.cumsum(terms, -1)[..., -1], terms.sum(-1, np.float64)) <= 1


def test_a_truncating_cast_is_caught_only_where_it_changes_the_result():
    x = torch.randn(512, 64, generator=torch.Generator().manual_seed(0))
    assert "truncation" in recommend("sum", inputs=x.bfloat16(), reference="exact").caught
    assert "truncation" in recommend("sum", inputs=x.round().bfloat16(), reference="exact").missed


def test_an_index_is_explained():
    tol = recommend("index_add", inputs=(torch.arange(64) % 4, torch.ones(64).half()))
    assert "<int64 (64,)>" in tol.explain(full=True)
    assert "index" in tol.docstring()


def test_a_layer_with_no_bias_is_taken_as_it_is():
    x, w = torch.ones(4, 8), torch.ones(2, 8)
    assert recommend("linear", inputs=(x, w, None)) == recommend("linear", inputs=(x, w))


def test_tensors_with_no_dense_values_are_named():
    with pytest.raises(TypeError, match="sparse"):
        recommend("sum", inputs=torch.eye(4).to_sparse())
    with pytest.raises(ValueError, match="meta"):
        recommend("sum", inputs=torch.eye(4, device="meta"))


def test_a_pair_for_fp8_tensors_pickles():
    tol = recommend("sum", inputs=torch.ones(4, 8).to(torch.float8_e4m3fn), out_dtype="bf16")
    assert pickle.loads(pickle.dumps(tol)) == tol
