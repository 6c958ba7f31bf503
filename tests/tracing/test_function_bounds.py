"""The pairs against real torch kernels: they hold, and are nearly reached."""

import math
import statistics
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.special import ndtr

from benchmarks.function_cases import CASES, draw
from benchmarks.functions import as_tuple, implementations, loosened, results, used
from tolmodel import recommend_for
from tolmodel.model.errors.deviations import independent_elements, spread

pytestmark = [
    pytest.mark.filterwarnings("ignore::tolmodel.ToleranceWarning"),
    pytest.mark.usefixtures("simulation_alone"),
]
bf16 = torch.bfloat16


def tolerances(fn, args, **options):
    found = recommend_for(fn, *args, gradients=True, **options)
    tols = [tol for tol in (*as_tuple(found.outputs), *found.gradients) if tol]
    return tols, as_tuple(found.grad_outputs)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("mlp_gelu", bf16),
        ("rms_norm", torch.half),
        ("layer_norm", torch.float32),
        ("softmax", torch.float32),
        ("flash_attention", bf16),
        ("causal_attention", torch.half),
        ("cross_entropy", torch.half),
        ("adam_step", torch.half),
        ("conv_silu", torch.half),
    ],
)
def test_correct_kernels_pass_and_the_planted_fault_fails(name, dtype):
    fn, args = CASES[name][0], draw(name, dtype, seed=5)
    tols, upstream = tolerances(fn, args, reference="exact", hardware="cpu")
    exact = results(fn, args, upstream, torch.float64)

    def shares(kernel):
        return [used(a, b, *tol) for a, b, tol in zip(kernel, exact, tols, strict=True)]

    eager, wide = map(shares, implementations(fn, args, upstream).values())
    assert max(eager + wide) <= 1
    # In float32 the pair covers sums in sequence, which torch's blocked ones stay well inside.
    assert statistics.median(eager) > (0.02 if dtype == torch.float32 else 0.1)
    assert max(shares(results(partial(fn, bug=True), args, upstream))) > 1


def test_a_loose_rate_is_kept_and_is_not_far_off():
    def fn(x, w):
        return (x @ w).tanh() @ w.T

    shares = []
    for _ in range(30):
        x, w = torch.randn(16, 32).to(bf16), (torch.randn(32, 32) / 8).to(bf16)
        pair = loosened(recommend_for(fn, x, w, reference="exact"))
        shares.append(used(fn(x, w), fn(x.double(), w.double()), *pair))
    assert sum(share > 1 for share in shares) <= 5
    assert statistics.median(shares) > 0.55


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: F.mish(x) + F.softplus(x) * F.logsigmoid(x),
        lambda x: x.var(1) + x.norm(dim=1) + x.logcumsumexp(1)[:, -1],
        lambda x: x.softmax(0) + x.cumsum(1),
        lambda x: F.smooth_l1_loss(x, x.flip(0), reduction="none"),
        lambda x: F.avg_pool2d(F.interpolate(x[None, None], size=31, mode="bilinear"), 3),
        lambda x: F.group_norm(x[None], 2) + F.instance_norm(x[None]),
        lambda x: F.embedding_bag(torch.arange(24).view(4, 6) % 5, x),
        lambda x: torch.stack(torch._foreach_addcmul([x], [x], [x], 0.1)),
    ],
)
@pytest.mark.parametrize("dtype", [bf16, torch.float32])
def test_other_ops_are_covered(fn, dtype):
    args = [torch.randn(24, 20).to(dtype)]
    tols, upstream = tolerances(fn, args, reference="exact", hardware="cpu")
    pairs = zip(
        results(fn, args, upstream), results(fn, args, upstream, torch.float64), strict=True
    )
    for tol, (eager, exact) in zip(tols, pairs, strict=True):
        assert 0.01 < used(eager, exact, *tol) <= 1


def test_a_float32_sum_in_sequence_is_covered_even_where_its_errors_repeat():
    for x in (torch.randn(2000, 256), torch.full((4, 16384), 0.1)):
        tol = recommend_for(lambda x: x.sum(-1), x, reference="exact")
        in_sequence = torch.from_numpy(np.cumsum(x.numpy(), axis=1)[:, -1])
        assert 0.1 < used(in_sequence, x.double().sum(-1), *tol) <= 1


def test_case_12_the_weight_gradient_of_a_layer_norm_needs_its_own_pair():
    """triton's test, at a sixteenth of its width: the rows are what the weight gradient sums."""
    x = (-2.3 + 0.5 * torch.randn(1151, 512)).half()
    args = [x, torch.rand(512).half(), torch.rand(512).half()]
    upstream = (0.1 * torch.randn_like(x),)

    def fn(x, w, b):
        return F.layer_norm(x, w.shape, w, b)

    found = recommend_for(fn, *args, grad_outputs=upstream)
    tols = (found.outputs, *found.gradients)
    eager, wide = implementations(fn, args, upstream).values()
    assert all(0.05 < used(a, b, *tol) <= 1 for a, b, tol in zip(eager, wide, tols, strict=True))
    # One atol for all is too tight for the weight's gradient, and blind to 2% of the input's.
    assert used(eager[2], wide[2], 1e-2, 0) > 1
    assert found.gradients[1].audit(atol=1e-2, rtol=0).flaky
    assert used(wide[1] * 1.01, wide[1], 1e-2, 0) < 1 < used(wide[1] * 1.01, wide[1], *tols[1])


def test_case_15_a_baseline_that_happens_to_be_exact():
    """With one key the output is v and the query's gradient is zero, but only in exact terms."""
    args = [torch.randn(1, 2, length, 64).to(bf16) for length in (32, 1, 1)]
    fn = F.scaled_dot_product_attention
    tols, upstream = tolerances(fn, args, reference="exact")

    def plain(q, k, v):
        return (q @ k.mT / 8).softmax(-1) @ v

    exact, baseline = (results(plain, args, upstream, dtype) for dtype in (torch.float64, bf16))
    flash = results(fn, args, upstream)
    assert (flash[1] - exact[1]).abs().max() > 2 * (baseline[1] - exact[1]).abs().max() == 0
    assert all(used(a, b, *tol) <= 1 for a, b, tol in zip(flash, exact, tols, strict=True))
    assert used(flash[0] * 1.02, exact[0], *tols[0]) > 1


@pytest.mark.parametrize("rare", [0, 100])
def test_pooling_recovers_the_true_tail(rare):
    true = np.ones(100_000)
    true[:rare] = 4
    errors = np.random.default_rng(0).standard_normal((16, len(true))) * true
    found = spread(np.ones_like(true), np.sqrt(np.square(errors).mean(0)), 16, len(true), 1e-12)

    def quantile(count, deviation):
        grid = np.linspace(1, 80, 400)[:, None]
        return grid[((count * 2 * ndtr(-grid / deviation)).sum(1) > 1e-6).sum(), 0]

    assert 0.95 < quantile(found.count, found.deviation) / quantile(1, true) < 1.5


def test_shared_errors_count_as_few_elements():
    rng = np.random.default_rng(0)
    assert independent_elements(rng.standard_normal((16, 4)).repeat(500, 1), 2000) < 10
    assert independent_elements(rng.standard_normal((16, 2000)), 2000) > 1000


def exp2(x):
    return (x * math.log2(math.e)).exp2()


def softmax_by_exp2(x):
    weights = exp2(x - x.amax(1, keepdim=True))
    return weights * (1 / weights.sum(1, keepdim=True))


@pytest.mark.parametrize(
    ("fn", "kernel"),
    [
        (lambda x: x / 3, lambda x: x * (1 / 3)),
        (lambda x: x / 0.7, lambda x: x * (1 / torch.tensor(0.7))),
        (lambda x: x / x.flip(0), lambda x: x * (1 / x.flip(0))),
        (lambda x: (x * 4).exp(), lambda x: exp2(x * 4)),
        (lambda x: (x * 4).exp_(), lambda x: exp2(x * 4)),
        (lambda x: (x - 30).sigmoid(), lambda x: 1 / (1 + exp2(30 - x))),
        (lambda x: F.silu(x - 30), lambda x: (x - 30) / (1 + exp2(30 - x))),
        (lambda x: (x * 16).softmax(1), lambda x: softmax_by_exp2(x * 16)),
    ],
)
def test_the_usual_float32_rewrites_pass(fn, kernel):
    x = torch.randn(2000, 3)
    assert 0.1 < used(kernel(x), fn(x.double()), *recommend_for(fn, x, reference="exact")) <= 1


def test_a_cpu_is_not_allowed_exp2():
    x = torch.randn(2000) + 20
    tol = recommend_for(torch.exp, x, reference="exact", hardware="cpu")
    assert used(x.exp(), x.double().exp(), *tol) <= 1 < used(exp2(x), x.double().exp(), *tol)


@pytest.mark.parametrize(("mode", "offset"), [("bilinear", 0), ("bicubic", 0), ("bicubic", 100)])
def test_interpolation_carries_over_to_other_draws(mode, offset):
    fn = partial(F.interpolate, scale_factor=2.7, mode=mode)
    draws = torch.randn(40, 1, 1, 40, 40) + offset
    tols, upstream = tolerances(fn, draws[:1], reference="exact")
    for x in draws:
        eager, exact = (results(fn, [x], upstream, dtype) for dtype in (x.dtype, torch.float64))
        assert all(0.04 < used(a, b, *t) <= 1 for a, b, t in zip(eager, exact, tols, strict=True))


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_grid_sample_is_continuous(mode):
    fn = partial(F.grid_sample, mode=mode, align_corners=False)
    x, grid = torch.randn(1, 2, 100, 100), torch.rand(1, 30, 30, 2) * 2.2 - 1.1
    tol = recommend_for(fn, x, grid, reference="exact")
    assert 0.04 < used(fn(x, grid), fn(x.double(), grid.double()), *tol) <= 1
    assert not tol.warnings


@pytest.mark.parametrize("fn", [F.silu, F.mish])
def test_a_saturating_gradient_carries_over_to_other_draws(fn):
    x, other = torch.randn(2, 16384) * 8
    tols, upstream = tolerances(fn, [x], reference="exact", hardware="cpu")
    eager, exact = (results(fn, [other], upstream, dtype) for dtype in (x.dtype, torch.float64))
    assert 0.1 < used(eager[1], exact[1], *tols[1]) <= 1
    assert not tols[1].warnings


def test_channels_last_group_norm_loses_digits_to_its_mean():
    fn = partial(F.group_norm, num_groups=8)
    x = (torch.randn(2, 32, 64, 64).half() + 10).contiguous(memory_format=torch.channels_last)
    tol = recommend_for(fn, x, reference="exact")
    assert 0.02 < used(fn(x), fn(x.double()), *tol) <= 1
    assert not tol.warnings
    assert recommend_for(fn, x.contiguous(), reference="exact").rtol < tol.rtol / 3


@pytest.mark.parametrize("dtype", [bf16, torch.float32], ids=str)
def test_a_finite_mask_leaves_atol_small(dtype):
    x, mask = torch.randn(64, 64).to(dtype), torch.rand(64, 64) < 0.3
    tol = recommend_for(lambda x: x.masked_fill(mask, -1e9).log_softmax(-1), x)
    assert tol.atol < 100 * torch.finfo(dtype).eps


def test_a_gradient_of_zero_gets_no_huge_rtol():
    x = torch.randn(64, 64).to(bf16)
    found = recommend_for(partial(F.softmax, dim=-1), x, grad_outputs=x * 0 + 1, reference="exact")
    assert found.gradients[0].rtol < 0.01
