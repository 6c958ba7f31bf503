"""`sweep` finds each kind of hidden fault, says what matters, and passes correct kernels."""

import json
import random
import warnings
from functools import partial

import numpy as np
import pytest
import torch

import tolmodel
from tolmodel.checks.kernels import expectation
from tolmodel.checks.sweeps import hostile, planning
from tolmodel.checks.sweeps.variations import VARIATIONS

SIZES = {"m": range(1, 9), "n": range(1, 140)}
softmax = partial(torch.softmax, dim=-1)


@pytest.fixture(autouse=True)
def fewest_runs(monkeypatch):
    monkeypatch.setattr(expectation, "_SECONDS", 0.0)


def make(m=4, n=24, dtype=torch.float32):
    return torch.randn(m, n, dtype=dtype)


def failure(kernel, fn, make=make, **options):
    """The report, after its printed lines have failed too."""
    with pytest.raises(tolmodel.CheckFailed) as caught:
        tolmodel.sweep(kernel, fn, make, **options)
    report = caught.value.report
    assert not report
    assert report.cause.startswith("the kernel raises") == bool(caught.value.__cause__)
    assert report.failure.code.splitlines()[-1] in str(caught.value)
    json.dumps(report.to_dict(), allow_nan=False)
    with pytest.raises(type(caught.value.__cause__ or caught.value)):
        exec(report.failure.code, {"kernel": kernel, "fn": fn, "make": make, "options": options})
    return report


def test_a_correct_kernel_passes_every_variation_and_nothing_is_touched():
    def kernel(x):
        return softmax(x.float()).to(x.dtype)

    before = torch.get_rng_state(), random.getstate(), np.random.get_state()[1]  # noqa: NPY002
    sizes = SIZES | {"dtype": [torch.bfloat16, torch.float16]}
    report = tolmodel.sweep(kernel, softmax, make, sizes=sizes, cases=40)
    assert report.verdict == "noise"
    assert set(report.tried) == {"plain", *VARIATIONS} - {"propagation"}
    assert "gradients=True" in report.explain()
    assert torch.equal(before[0], torch.get_rng_state())
    assert before[1] == random.getstate()
    assert (before[2] == np.random.get_state()[1]).all()  # noqa: NPY002


def test_the_plan_has_the_edges_small_first_and_follows_the_seed():
    plan = partial(planning.plan, {"k": range(16, 4096, 16)}, {"sizes", *VARIATIONS}, 60)
    sizes = [x.sizes["k"] for x in plan(0)]
    assert sizes == sorted(sizes)
    assert {16, 4080, 1008, 1024, 1040} <= set(sizes) <= set(range(16, 4096, 16))
    assert plan(0) == plan(0) != plan(1)


@pytest.mark.parametrize(
    ("wrong", "least", "words"),
    [
        (lambda n: n % 64, 1, "only when n is not a multiple of 64"),
        (lambda n: n > 100, 101, "only when n is at least 101"),
        (lambda n: n > 32 and n % 32, 33, "only when n is at least 33 and not a multiple of 32"),
        (lambda n: n == 1, 1, "only when n is 1"),
    ],
)
def test_a_size_is_shrunk_and_its_rule_is_named(wrong, least, words):
    def kernel(x):
        return x * (3 if wrong(x.shape[1]) else 2)

    report = failure(kernel, lambda x: x * 2, sizes=SIZES, vary="sizes", cases=30)
    assert (report.sizes, report.args[0].shape) == ({"m": 1, "n": least}, (1, least))
    assert report.failure.conditions == (words,)


def test_an_overflow_is_shrunk_to_its_scale():
    report = failure(lambda x: x.exp() / x.exp().sum(-1, True), softmax, vary="mean", cases=4)
    assert "only at a scale above" in report.explain()
    # exp overflows float32 at 88.7, and a scale is found to within a quarter.
    assert 87 < report.args[0].max() < 89 * 1.25


def test_nan_must_not_spread_but_need_not_propagate():
    ones = partial(tolmodel.sweep, fn=torch.sin, make=make, cases=3)
    assert ones(lambda x: x.nan_to_num(0, 0, 0).sin(), vary="nonfinite")
    failure(lambda x: x.nan_to_num(0, 0, 0).sin(), torch.sin, vary="propagation", cases=3)
    report = failure(lambda x: x.sin() + 0 * x.sum(), torch.sin, vary="nonfinite", cases=3)
    assert not report.args[0].isfinite().all()


def test_one_nan_leaves_the_early_bands_of_other_rows_narrow():
    def kernel(x):
        return softmax(x) * (1.01 if x.isnan().any() else 1)

    failure(kernel, softmax, vary="nonfinite", cases=2)


def test_ignored_strides_are_suspect_and_a_refusal_is_reported():
    def reads_flat(x):
        return x.as_strided(x.shape, (x.shape[1], 1)) * 2

    halves = partial(make, dtype=torch.bfloat16)
    assert failure(reads_flat, lambda x: x * 2, halves, vary="layout", cases=4).verdict == "suspect"
    report = tolmodel.sweep(
        lambda x: x.view(-1).sin().view(x.shape), torch.sin, make, vary="layout", cases=4
    )
    assert report
    assert "RuntimeError" in report.refused[0][1]


def test_an_incoming_gradient_is_laid_out_too():
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x * 2)
        backward = staticmethod(lambda _, g: g.as_strided(g.shape, (g.shape[1], 1)) * 2)

    report = failure(Double.apply, lambda x: x * 2, vary="layout", cases=3, gradients=True)
    assert report.failure.conditions[0].startswith("only with grad_outputs[0]")


def test_an_error_at_a_supported_size_fails():
    def kernel(x):
        return x.view(len(x), -1, 2).sin().flatten(1)

    report = failure(kernel, torch.sin, sizes=SIZES, cases=8)
    assert (report.verdict, report.sizes) == ("suspect", {"m": 1, "n": 1})
    assert "not a multiple of 2" in report.explain()


def cached_by_address():
    cache = {}
    return lambda x: cache.setdefault(x.data_ptr(), (x.sin(), x))[0].clone()


def one_buffer():
    out = torch.empty(4, 24)
    return lambda x: out.copy_(x.sin())


@pytest.mark.parametrize(
    ("kernel", "name"), [(cached_by_address, "refilled"), (one_buffer, "later")]
)
def test_history(kernel, name):
    report = failure(kernel(), torch.sin, (make(),), vary="history", cases=4)
    assert report.failure.conditions == (f"only {VARIATIONS[name].words}",)


def test_a_module_that_is_meant_to_remember_passes():
    norm = torch.nn.BatchNorm1d(24)
    report = tolmodel.sweep(norm, norm, make, vary="history", cases=2, gradients=True)
    assert report
    assert len(report.skipped) == 1
    assert not norm.running_mean.any()


def test_any_right_gradient_at_a_tie_passes_and_a_doubled_one_fails():
    def doubled(x):
        top = x.detach().amax(-1, keepdim=True)
        return top[:, 0] + ((x - top) * (x == top)).sum(-1)

    options = {"vary": "ties", "cases": 2, "gradients": True}
    amax = partial(torch.amax, dim=-1)
    assert len(tolmodel.sweep(lambda x: x.max(-1).values, amax, make, **options).skipped) == 1
    failure(doubled, amax, **options)


def test_tanh_from_a_sigmoid_passes_on_tiny_16_bit_values():
    def kernel(x):
        return (2 * torch.sigmoid(2 * x.float()) - 1).to(x.dtype)

    tiny = hostile.scaled(hostile.draw(make, 0, dtype=torch.bfloat16)[0], 2.0**-20)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", tolmodel.ToleranceWarning)
        assert tolmodel.check(kernel, torch.tanh, tiny).verdict in ("noise", "unclear")


def test_a_difference_of_other_terms_passes_just_under_a_power_of_two():
    def kernel(x, y):
        return (1 - y) * x - torch.nn.functional.logsigmoid(x)

    def made():
        return (torch.randn(35, 100) * 3 / 256).half().requires_grad_(), torch.rand(35, 100).half()

    fn = partial(torch.nn.functional.binary_cross_entropy_with_logits, reduction="none")
    assert tolmodel.check(kernel, fn, *hostile.draw(made, 0), gradients=True)


def test_a_little_more_rounding_on_hostile_values_is_listed_and_much_more_fails():
    def added(dtype):
        def kernel(x):
            parts = x.float().split(2 if x.min() >= 0 else 256, -1)
            return sum(x.sum(-1).to(dtype) for x in parts).to(x.dtype)

        return kernel

    fn, options = partial(torch.sum, dim=-1), {"vary": "positive", "cases": 2}
    report = tolmodel.sweep(added(torch.half), fn, partial(make, 64, 16, torch.half), **options)
    assert report
    assert "error_budget=" in report.rough[0][1]
    assert "a little more rounding" in report.explain()
    longer = partial(make, 64, 256, torch.half)
    assert failure(added(torch.bfloat16), fn, longer, **options).verdict == "inaccurate"


def test_a_rough_case_is_made_harsher():
    def one_pass(x):
        mean = x.mean(-1, keepdim=True)
        return (x - mean) * (x.square().mean(-1, keepdim=True) - mean.square() + 1e-5).rsqrt()

    fn = partial(torch.layer_norm, normalized_shape=[24])
    # The only hostile case has a mean of 32, which costs this formula little.
    assert failure(one_pass, fn, vary="mean", cases=2).verdict == "inaccurate"


def test_an_amount_that_one_dtype_has_no_room_for_is_tried_in_another():
    sizes = {"dtype": [torch.float16, torch.float32]}
    for seed in range(2):
        options = {"sizes": sizes, "vary": ("sizes", "mean"), "cases": 5, "seed": seed}
        failure(lambda x: x.clamp_min(-1e4) * 2, lambda x: x * 2, **options)


def test_a_saturated_gradient_is_rough_and_a_tiny_argument_must_keep_its_digits():
    options = {"vary": "mean", "cases": 2, "gradients": True}
    report = tolmodel.sweep(torch.sigmoid, lambda x: 1 / (1 + (-x).exp()), make, **options)
    assert "saturates" in report.rough[0][1]
    failure(lambda x: x.exp() - 1, torch.expm1, vary="scale", cases=6)


def test_a_running_sum_may_carry_an_outliers_rounding_to_its_neighbours():
    def from_the_total(x):
        return x.sum(-1, keepdim=True) - x.cumsum(-1) + x if x.max() > 100 else fn(x)

    def fn(x):
        return x.flip(-1).cumsum(-1).flip(-1)

    report = tolmodel.sweep(from_the_total, fn, partial(make, 12, 4), vary="outliers", cases=2)
    assert "largest results" in report.rough[0][1]


def test_a_subnormal_argument_may_be_scaled_first_but_not_flushed():
    def made():
        return torch.randn(8, 64).half(), torch.randn(64, 8).half() * 64

    def fn(x, w):
        return x @ w / 16

    def flushing(x, w):
        return fn(x.where(x.abs() >= torch.finfo(x.dtype).smallest_normal, 0), w)

    def overflowing(x, w):
        return fn(x, w) * (x.abs().max().reciprocal() * 0 + 1)

    options = {"vary": "scale", "cases": 16, "keep": [1]}
    report = tolmodel.sweep(lambda x, w: x / 16 @ w, fn, made, **options)
    assert any("subnormal" in why for _, why in report.rough)
    for wrong in (flushing, overflowing):
        with pytest.raises(tolmodel.CheckFailed):
            tolmodel.sweep(wrong, fn, made, **options)


def test_a_failure_by_luck_gets_no_rule_for_sizes_and_make_may_have_its_own_generator():
    rng = torch.Generator().manual_seed(0)

    def made(n):
        return torch.randn(n, generator=rng)

    with pytest.raises(tolmodel.CheckFailed) as caught:
        tolmodel.sweep(
            lambda x: x.where(x < 2, 0) * 2, lambda x: x * 2, made, sizes={"n": range(1, 200)}
        )
    found = caught.value.report.failure
    assert found.args[0].max() >= 2
    assert "no rule for sizes" in found.conditions[-1]
    assert "does not repeat itself" in found.code


def test_a_result_that_rounds_to_zero_has_no_gain():
    def fn(x):
        return (torch.nn.functional.softplus(x) - x).mean()

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", tolmodel.ToleranceWarning)
        report = tolmodel.check(
            lambda x: (-x).exp().log1p().mean() * 0, fn, torch.full((2,), 19.0).half()
        )
    assert report.verdict != "suspect"


def test_flash_attentions_gradients_may_overflow_only_where_its_logsumexp_is_lost():
    def fn(q, k, v):
        return softmax(q @ k.mT / 32**0.5) @ v

    def without_maximum(q, k, v):
        weights = (q @ k.mT / 32**0.5).exp()
        return weights / weights.sum(-1, keepdim=True) @ v

    made = hostile.draw(lambda: [*torch.randn(3, 1, 1, 40, 32)], 0)
    flash = torch.nn.functional.scaled_dot_product_attention
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", tolmodel.ToleranceWarning)
        huge = tolmodel.check(flash, fn, *(x * 2**17 for x in made), gradients=True)
    assert (huge.outputs[0].verdict, huge.verdict) == ("noise", "unclear")
    with pytest.raises(tolmodel.CheckFailed, match="not_finite"):
        tolmodel.check(without_maximum, fn, *(x * 16 for x in made), gradients=True)


def test_the_first_argument_may_be_scratch():
    assert tolmodel.sweep(torch.Tensor.sin_, torch.sin, make, vary="layout", cases=6, scratch=0)


def test_integers_masks_and_kept_arguments_stay_as_made():
    made, seen = (make(), torch.rand(24), torch.arange(4), torch.eye(4, 24)), []

    def fn(x, shares, rows, mask):
        return x[rows] * shares * mask

    def kernel(*args):
        seen.append([torch.equal(x, y) for x, y in zip(args, made, strict=True)])
        return fn(*args)

    tolmodel.sweep(kernel, fn, made, vary=("scale", "negative"), keep="shares", cases=4)
    assert np.all(seen, 0).tolist() == [False, True, True, True]


def test_what_the_reference_does_not_survive_is_skipped():
    report = tolmodel.sweep(
        lambda x: x.abs().log(), torch.log, (torch.rand(4, 8) + 1,), vary="negative", cases=2
    )
    assert [reason for _, reason in report.skipped] == ["fn gives NaN or overflows"]


def test_a_sweep_that_sees_nothing_is_unclear():
    with pytest.warns(tolmodel.ToleranceWarning, match="all zeros"):
        report = tolmodel.sweep(torch.zeros_like, lambda x: x * 0, make, cases=2)
    assert report.verdict == "unclear"


def test_jax():
    jax = pytest.importorskip("jax")

    def kernel(x):
        return jax.numpy.exp(x) / jax.numpy.exp(x).sum(-1, keepdims=True)

    def made():
        return jax.numpy.asarray(np.random.randn(3, 8), "float32")  # noqa: NPY002

    assert tolmodel.sweep(
        jax.nn.softmax, jax.nn.softmax, made, vary=("history", "nonfinite"), cases=5
    )
    report = failure(kernel, jax.nn.softmax, made, vary="scale", cases=2)
    assert isinstance(report.args[0], jax.Array)


@pytest.mark.parametrize("name", ["transposed", "sliced", "strided", "offset"])
def test_a_layout_keeps_the_values_amid_poison(name):
    view = getattr(hostile, name)(x := torch.randn(2, 3, 5))
    memory = view.new_empty(0).set_(view.untyped_storage())
    assert torch.equal(view, x)
    assert memory.isnan().sum() == len(memory) - x.numel() > 0


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"sizes": {"rows": [1]}}, "keywords of make"),
        ({"sizes": {"m": []}}, "no value for m"),
        ({"vary": "value"}, "Did you mean 'values'"),
        ({"keep": "weights"}, "keep has 'weights'"),
        ({"gradient": True}, "Did you mean 'gradients'"),
        ({"seed": -1}, "negative"),
        ({"cases": 0}, "at least 1"),
        ({"error_budget": -1}, "error_budget"),
    ],
)
def test_bad_input_is_named(options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        tolmodel.sweep(torch.sin, torch.sin, make, **options)
