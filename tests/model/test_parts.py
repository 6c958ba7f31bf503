"""The engine's parts, each against an independent oracle."""

import mpmath
import numpy as np
import pytest
from scipy import stats

from tolmodel import bf16, blocked, fp16, fp32, lognormal, normal, uniform
from tolmodel.describe.kernel import Kernel
from tolmodel.empirical import emulation
from tolmodel.model.errors.cumulants import Error, Tail
from tolmodel.model.errors.distributions import Cast, ScenarioMixture
from tolmodel.model.fit import narrowest_pair, round_up
from tolmodel.model.sums import running_sums
from tolmodel.model.sums.additions import GridErrors
from tolmodel.model.sums.equal_terms import constant_errors
from tolmodel.model.sums.partial_sums import PartialSums
from tolmodel.model.sums.running_sums import weighted_paths
from tolmodel.model.sums.summation_trees import groups_by_level, plans
from tolmodel.model.sums.terms import operand_terms, product_terms


@pytest.mark.parametrize("z", [1.0, 5.0, 11.0])
def test_a_normal_tail_matches_mpmath(z):
    chance, _ = Tail(Error.normal(0.0, np.array([2.0]))).beyond(np.array([2 * z]))
    assert chance[0] == pytest.approx(float(mpmath.ncdf(-z)), rel=0.01)


@pytest.mark.parametrize("rate", [0.02, 0.5, 10])
def test_rare_errors_are_covered_as_a_poisson_number_of_them(rate):
    rng = np.random.default_rng(0)
    counts = rng.poisson(rate, 400_000)
    errors = np.bincount(
        np.repeat(np.arange(len(counts)), counts), rng.uniform(-1, 1, counts.sum())
    )
    quantile = np.sort(errors)[-100]
    tail = Tail(Error(variance=np.array([rate / 3]), fourth=rate / 5, cap=np.inf))
    assert tail.beyond(1.5 * quantile)[0] < 100 / len(counts) < tail.beyond(0.95 * quantile)[0]


@pytest.mark.parametrize("step", [2.0**-9, 0.25, 4.0])
@pytest.mark.parametrize(
    "factors", [[normal(0.3, 1)], [lognormal()], [uniform(), uniform()]], ids=str
)
def test_the_error_on_a_grid_matches_a_large_sample(factors, step):
    rng, operands = np.random.default_rng(0), [(factor, fp16) for factor in factors]
    x = np.prod([fp16.round(factor.sample(400_000, rng)) for factor in factors], axis=0)
    errors = step * np.rint(x / step) - x
    terms = product_terms(*operands) if len(factors) == 2 else operand_terms(*operands[0])
    found = GridErrors(terms).on(np.array([step])).error
    assert found.variance[0] == pytest.approx(errors.var(), rel=0.1)
    assert found.bias[0] == pytest.approx(errors.mean(), abs=0.01 * errors.std(), rel=0.03)


def test_sums_of_uniform_terms_match_irwin_and_hall_far_out():
    sums, z = PartialSums(operand_terms(uniform(0, 1), fp32)), np.array([-6.0, -2, 1, 4, 6])
    for n in (8, 24):
        ours = sums.at_score(n, z)
        exact = n / 2 + np.sign(z) * (n / 2 - stats.irwinhall(n).ppf(stats.norm.cdf(-abs(z))))
        assert ours - n / 2 == pytest.approx(exact - n / 2, rel=0.05)


def test_a_heavy_tail_is_one_large_term():
    far = PartialSums(operand_terms(lognormal(0, 2), fp32)).at_score(1024, np.array([7.0]))
    largest = np.exp(2 * stats.norm.isf(stats.norm.sf(7) / 1024))
    assert 0.9 * largest < far[0] < 2 * largest


def test_weighted_paths_reach_the_brownian_bridges_far_tail():
    plan = plans(Kernel(fp32, fp32, fp32, "sequential"), 4096)
    paths = weighted_paths(PartialSums(operand_terms(normal(), fp32)), 4096, plan)
    bridge = (paths.sums - paths.sums[-1] * paths.knots[:, None] / 4096) / 64
    energy = (bridge**2).sum(0) / 32
    for level in (1.0, 5.0):
        # The Cramer-von Mises tail: its leading chi-squared term, times sqrt(2) for the others.
        exact = np.sqrt(2) * stats.chi2(1).sf(np.pi**2 * level)
        assert paths.weight @ (energy > level) == pytest.approx(exact, rel=0.25)


@pytest.mark.parametrize("order", ["sequential", "tree", blocked(7)], ids=str)
@pytest.mark.parametrize("rounding", ["nearest", "truncate"])
def test_equal_terms_are_summed_bit_for_bit(order, rounding):
    rng = np.random.default_rng(0)
    for n, split_k in [(2, 1), (37, 1), (1000, 1), (777, 5)]:
        term = float(bf16.round(rng.uniform(-3, 3)))
        kernel = Kernel(bf16, bf16, bf16, order, accum_rounding=rounding, split_k=split_k)
        (plan,) = plans(kernel, n)
        assert sum(count for _, _, count in groups_by_level(plan, n)) == n - 1
        emulated = emulation.reduce(np.full((1, n), term), kernel)[0]
        assert constant_errors(term, n, plan, last_is_cast=False)[0] == emulated - n * term


def test_the_fit_finds_a_known_pair():
    value = np.geomspace(1e-4, 10, 500)
    error = Error(bias_radius=0.02 + 0.01 * value).map(lambda x: x + np.zeros(500))
    atol, rtol = narrowest_pair(
        ScenarioMixture(np.full(500, 1 / 500), value, error, None, None), 1e-6, 1e-3
    )
    assert (atol, rtol) == pytest.approx((0.02, 0.01), rel=0.08)
    assert (error.bias_radius <= atol + rtol * value).all()


def test_rounding_up_never_goes_down():
    assert [round_up(x) for x in (0.125, 2**-7, 0.0, 999.01)] == [0.125, 0.00782, 0.0, 1000.0]


def test_the_shapes_of_like_groups_do_not_hang_on_the_last_bits():
    running = np.tril(np.ones((4, 4)))
    form, total = np.kron(np.eye(4), running.T @ running), np.full(16, 0.25)
    noise = 1e-15 * np.random.default_rng(0).standard_normal(form.shape)
    moved = running_sums._shapes(form + noise + noise.T, total)[0]
    np.testing.assert_allclose(moved, running_sums._shapes(form, total)[0], atol=1e-5)


def test_a_result_just_below_a_power_of_two_passes_one_ulp():
    error = Error(variance=1e-10).map(lambda x: np.full(1, x))
    dist = ScenarioMixture(np.ones(1), np.array([64 - 1e-6]), error, Cast(bf16), Cast(bf16))
    assert dist.failure_rate(0, bf16.eps) < 1e-20
