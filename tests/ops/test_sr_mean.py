import mpmath
import numpy as np
import pytest
import torch
from scipy.stats import binom

import tolmodel
from tolmodel import bf16, blocked, constant, fp16, fp32, lognormal, normal, ops, uniform
from tolmodel.formats import as_format
from tolmodel.model.stochastic.binomial import binomial_tail
from tolmodel.model.stochastic.draw_sum import mean_rounding

CASE = dict(n=100_000, inputs=uniform(0, 100), numel=32)


def recommend(dtype=bf16, **arguments):
    return tolmodel.recommend("sr_mean", dtype, **arguments)


def simulate(fmt, x, n, rng, random_bits=32):
    """The mean of n roundings that add random bits to each magnitude and truncate."""
    down, step = fmt.round(x, "truncate"), fmt.spacing(x)
    chance = np.floor((x - down) / step * 2.0**random_bits) / 2.0**random_bits
    return fp32.round(down + step * rng.binomial(n, chance) / n)


def exact_chances(fmt, x, n, atol, rtol):
    step = fmt.spacing(x)
    q, allowed = x / step % 1, (atol + rtol * x) / step
    up, down = np.floor(n * (q + allowed)), np.ceil(n * (q - allowed)) - 1
    return binom.sf(up, n, q) + binom.cdf(down, n, q)


def bf16_draws(x, n):
    """n stochastic roundings of each value, on the bits, as torchao does it."""
    noise = torch.randint(2**16, (n, len(x)), generator=torch.Generator().manual_seed(0))
    return ((x.view(torch.int32) + noise.int()) & -(2**16)).view(torch.float32)


def band(tol, magnitude):
    return tol.atol + tol.rtol * magnitude


@pytest.mark.parametrize("n", [10, 250, 10**5, 10**12])
@pytest.mark.parametrize("p", [1e-3, 0.5, 0.9])
@pytest.mark.parametrize("z", [0, 3, 11])
def test_tail_matches_mpmath(n, p, z):
    k = min(int(n * p + z * np.sqrt(n * p * (1 - p))) + 1, n)
    with mpmath.workdps(30):
        log_scale = mpmath.loggamma(n + 1) - mpmath.loggamma(k) - mpmath.loggamma(n + 1 - k)

        def density(t):
            return mpmath.exp(log_scale + (k - 1) * mpmath.log(t) + (n - k) * mpmath.log1p(-t))

        knots = sorted({max(p - s * np.sqrt(p * (1 - p) / n), 0) for s in (0, 1, 4, 30)})
        scale = density(mpmath.mpf(p))
        exact = scale * mpmath.quad(lambda t: density(t) / scale, knots, maxdegree=4)
    assert binomial_tail([k], n, p)[0] == pytest.approx(float(exact), rel=1e-4, abs=0)


def test_the_old_pair_flakes_and_the_wide_one_misses_nearest():
    old = tolmodel.audit("sr_mean", bf16, atol=3e-5, rtol=3e-5, **CASE)
    assert old.flake_rate == pytest.approx(0.0233, abs=5e-5)
    assert "nearest" in tolmodel.audit("sr_mean", bf16, atol=5e-3, rtol=5e-3, **CASE).missed
    tol = old.recommended
    assert "nearest" in tol.caught
    assert tol.analysis.figures["deviation"] == pytest.approx(4.337e-4, rel=2e-4)
    assert "4.34e-04" in tol.explain(full=True)
    x = np.random.default_rng(0).uniform(0, 100, 50_000)
    assert 0.5e-6 < 32 * exact_chances(bf16, x, 100_000, *tol).mean() < 1e-6
    assert band(tol, 50) < 1.02 * 5.82e-5 * 50


@pytest.mark.parametrize(
    ("dtype", "inputs", "n", "bits"),
    [
        (bf16, uniform(0, 100), 1, None),
        (bf16, normal(), 2, None),
        (bf16, normal(100, 0.05), 10, None),
        (bf16, normal(), 10_000, 3),
        (bf16, constant(1.0001), 1000, None),
        (fp16, lognormal(), 1000, None),
        ("e4m3", normal(0, 0.02), 100, None),
        ("e5m2", normal(3, 1), 10**7, None),
        ("e2m1", uniform(-6, 6), 10, None),
    ],
)
def test_described_inputs_are_safe_and_tight(dtype, inputs, n, bits):
    rng, fmt, rate = np.random.default_rng(0), as_format(dtype), 1e-3
    x = np.abs(fp32.round(inputs.sample(100_000, rng)))
    error = np.abs(simulate(fmt, x, n, rng, bits or 32) - x)
    tol = recommend(dtype, n=n, inputs=inputs, random_bits=bits, numel=1, flake_rate=rate)
    assert np.mean(error > band(tol, x)) < 1.2 * rate
    narrowest = min(
        max(np.quantile(error - rtol * x, 1 - rate), 0) + rtol * x.mean()
        for rtol in np.linspace(0, band(tol, x.mean()) / x.mean(), 9)
    )
    assert band(tol, x.mean()) < 1.2 * narrowest


@pytest.mark.parametrize("n", [3, 10, 64, 1000])
@pytest.mark.parametrize(("dtype", "high"), [(bf16, 1.1), ("e2m1", 6)])
def test_the_promise_holds_far_in_the_tail(dtype, high, n):
    tol = recommend(dtype, n=n, inputs=uniform(1, high), numel=1, flake_rate=1e-10)
    x = np.linspace(1, high, 50_001)
    assert exact_chances(as_format(dtype), x, n, *tol).mean() < 1e-10


@pytest.mark.parametrize("n", [1, 2, 10, 1000, 100_000])
@pytest.mark.parametrize("dtype", [bf16, "e4m3"])
def test_any_input_holds_for_the_worst_value_and_nearly_fails_it(dtype, n):
    fmt, rate = as_format(dtype), 1e-6 / 2**20
    q = np.append(np.linspace(0, 1, 4001), 2.0 ** -np.arange(1, 24))
    tol = recommend(dtype, n=n)
    for x in (1 + q * fmt.eps, q * fmt.smallest_subnormal):
        assert exact_chances(fmt, x, n, *tol).max() <= rate
        assert exact_chances(fmt, x, n, 0.93 * tol.atol, 0.93 * tol.rtol).max() > rate
    assert tol.basis == "proved"


def test_few_random_bits_leave_a_bias_that_draws_do_not_remove():
    assert recommend(n=10**7, random_bits=4).rtol == pytest.approx(2**-4 * 2**-7, rel=0.05)


@pytest.mark.parametrize(("n", "reached"), [(1000, 0.3), (100_000, 0.2)])
def test_the_tree_covers_torchs_mean_along_either_axis(n, reached):
    x = torch.linspace(1.003, 1.999, 32)
    draws = bf16_draws(x, n)
    step = bf16.spacing(x.numpy())
    bound = mean_rounding(recommend(n=n).problem.kernel, n, x.numpy() // step * step + step, step)
    for mean in (draws.mean(0), draws.t().contiguous().mean(1)):
        assert reached < np.max((mean - draws.double().mean(0)).abs().numpy() / bound) <= 1
        torch.testing.assert_close(mean, x, **recommend(n=n))


@pytest.mark.parametrize("order", ["sequential", "any", blocked(100_000)])
def test_a_sequential_mean_is_biased_and_covered(order):
    x = torch.linspace(1.9, 1.999, 32)
    error = np.abs(bf16_draws(x, 100_000).numpy().mean(0) / x.numpy() - 1).max()
    assert 1e-3 < error < recommend(n=100_000, order=order).rtol < 1.5 * error


def test_a_stalling_accumulator_warns():
    with pytest.warns(tolmodel.ToleranceWarning) as caught:
        recommend(n=10_000, order="sequential", accum_dtype=bf16)
    assert "stalls" in str(caught[0].message)


@pytest.mark.parametrize("inputs", [None, uniform(1, 4)])
@pytest.mark.parametrize(
    ("out", "reference"), [(bf16, "exact"), (fp16, "exact"), (bf16, "rounded"), (fp32, "kernel")]
)
def test_narrow_outputs_and_other_references(out, reference, inputs):
    rng = np.random.default_rng(0)
    x = rng.uniform(1, 4, 100_000)
    actual, other = (out.round(simulate(bf16, x, 100, rng)) for _ in range(2))
    expected = {"exact": x, "rounded": out.round(x), "kernel": other}[reference]
    tol = recommend(
        n=100, out_dtype=out, reference=reference, inputs=inputs, numel=1, flake_rate=1e-3
    )
    assert 0.55 < np.quantile(np.abs(actual - expected) / band(tol, expected), 1 - 1e-3) <= 1


@pytest.mark.parametrize("n", [4, 1000])
def test_faults_behave_as_real_ones(n):
    x = torch.linspace(1, 2, 2000)
    draws = bf16_draws(x, n)
    narrow = torch.zeros_like(x).bfloat16()
    for draw in draws.bfloat16():
        narrow += draw
    coins = torch.randint(
        2, draws.shape, dtype=torch.int32, generator=torch.Generator().manual_seed(0)
    )
    real = {
        "zeros": 0 * x,
        "gain": 1.01 * draws.mean(0),
        "narrow_accumulator": narrow.float() / n,
        "truncation": (x.view(torch.int32) & -(2**16)).view(torch.float32),
        "nearest": x.bfloat16().float(),
        "few_random_bits": ((x.view(torch.int32) + coins * 2**15) & -(2**16))
        .view(torch.float32)
        .mean(0),
    }
    dists = recommend(n=n, inputs=uniform(1, 2)).analysis.faults()
    assert dists.keys() == real.keys()
    for name, actual in real.items():
        relative = (actual / x - 1).abs()
        rtol = 0.999 * relative.median().item()
        share = (relative > rtol).float().mean().item()
        assert dists[name].failure_rate(0, rtol) == pytest.approx(share, abs=0.07), name


@pytest.mark.parametrize("count", [32, 10_000])
def test_the_tests_own_values(count):
    x = np.random.default_rng(0).uniform(0, 100, count).astype(np.float32)
    tol = recommend(n=1000, inputs=torch.tensor(x))
    x = x.astype(np.float64)
    assert exact_chances(bf16, x, 1000, *tol).sum() <= 1e-6
    assert exact_chances(bf16, x, 1000, 0.9 * tol.atol, 0.9 * tol.rtol).sum() > 1e-6


def test_huge_n_is_left_with_the_means_own_rounding():
    problem = ops.describe("sr_mean", dict(dtype=bf16, n=10**12, accum_dtype="fp64"))
    assert 2**-24 < ops.solve(problem)[1].rtol < 2**-23


def test_draws_needed_is_enough_and_nearly_the_fewest():
    n = tolmodel.draws_needed(bf16, atol=3e-5, rtol=3e-5, inputs=uniform(0, 100), numel=32)
    x = np.random.default_rng(0).uniform(0, 100, 50_000)
    rates = [32 * exact_chances(bf16, x, draws, 3e-5, 3e-5).mean() for draws in (n, int(0.8 * n))]
    assert rates[0] < 1e-6 < rates[1]
    assert tolmodel.draws_needed(bf16, **recommend(n=5000)) == pytest.approx(5000, rel=0.03)


def test_draws_needed_says_when_no_n_does():
    with pytest.raises(ValueError, match=r"no number of draws.*random_bits=4"):
        tolmodel.draws_needed(bf16, atol=3e-5, rtol=3e-5, random_bits=4)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({}, "needs n"),
        ({"n": 0}, "n must be at least 1"),
        ({"n": 9, "random_bits": 0}, "random_bits"),
        ({"n": 9, "inputs": np.array([np.inf])}, "infinity"),
        ({"n": 10**5, "accum_dtype": fp16, "inputs": normal()}, "overflows"),
    ],
)
def test_bad_arguments_are_named(arguments, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        recommend(**arguments)


@pytest.mark.parametrize("reference", ["kernel", "exact"])
@pytest.mark.parametrize("n", [1, 2, 4])
def test_few_draws_cover_the_first_cell_of_a_binade(n, reference):
    tol = tolmodel.recommend("sr_mean", "bf16", n=n, reference=reference, inputs=tolmodel.normal())
    # Just above 1, every draw of the kernel goes up, with chance q^n; the reference stays down.
    q = 1e-7 ** (1 / n)
    expected = 1 + q * 2**-7 * (reference == "exact")
    assert 1 + 2**-7 - expected <= tol.atol + tol.rtol * expected < 1.02 * 2**-7
