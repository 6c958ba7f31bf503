"""The false-alarm rate of one comparison, on errors whose distribution is known."""

import numpy as np
import pytest
import torch

from tolmodel.checks.models.comparison import compare
from tolmodel.checks.models.logits import _MORE_RUNS, _limit
from tolmodel.checks.models.simulation import Simulated, Simulation
from tolmodel.formats import bf16

SHAPE, TRIALS, RATE = (12, 32), 150, 0.05
ERRORS = {
    "independent": lambda: torch.randn(SHAPE),
    "all alike": lambda: torch.randn(()).expand(SHAPE),
    "alike in a row": lambda: torch.randn(SHAPE[0], 1).expand(SHAPE),
    "partly shared": lambda: torch.randn(SHAPE) + torch.randn(()),
    "one loud column": lambda: torch.randn(SHAPE) * (1 + 100 * (torch.arange(SHAPE[1]) == 0)),
}


def fails(draw, size):
    exact = torch.randn(SHAPE).double()

    def simulate(runs):
        errors = torch.stack([draw() * bf16.unit_roundoff for _ in range(runs)])
        return Simulated(exact, errors, bf16, bf16.unit_roundoff)

    one = Simulation(exact, simulate)
    return not compare(exact + size * draw() * bf16.unit_roundoff, one, None, RATE).outcome.passed


@pytest.mark.parametrize("kind", ERRORS)
def test_the_rate_holds_under_any_correlation(kind):
    torch.manual_seed(0)
    assert sum(fails(ERRORS[kind], 1) for _ in range(TRIALS)) <= 2 * RATE * TRIALS


def test_independent_errors_fail_at_under_three_times_their_size():
    torch.manual_seed(0)
    assert all(fails(ERRORS["independent"], 2.5) for _ in range(20))


@pytest.mark.parametrize("shared", [0, 0.3, 3], ids=["independent", "partly shared", "all alike"])
def test_the_limit_on_a_divergence_keeps_its_rate(shared):
    rng, rate, over, runs = np.random.default_rng(0), 0.01, 0, _MORE_RUNS
    sizes = rng.lognormal(0, 0.5, (16, 1)) / np.arange(1, 9)
    for _ in range(600):
        errors = (
            rng.normal(size=(runs + 1, 16, 8)) + shared * rng.normal(size=(runs + 1, 1, 1))
        ) * sizes
        products = np.einsum("arv,brv->rab", errors[1:], errors[1:])
        over += np.square(errors[0]).sum() > _limit(products, rate)[1]
    assert over <= 3 * rate * 600


def test_few_runs_serve_only_what_eager_torch_reproduces():
    torch.manual_seed(0)
    exact = torch.randn(64, 512)
    eager = exact.bfloat16()

    def judged(actual):
        asked = []

        def simulate(runs):
            asked.append(runs)
            errors = torch.randn(runs, *exact.shape) * exact * bf16.unit_roundoff / 2
            return Simulated(exact, errors, bf16, bf16.unit_roundoff)

        return compare(actual, Simulation(eager, simulate), None, 1e-6).outcome.passed, asked[0]

    flipped, one_wrong = eager.clone(), eager.clone()
    flipped.view(torch.int16)[::8, ::64] += 1
    one_wrong[5, 7] += 4
    assert judged(eager) == judged(flipped) == (True, 2)
    assert judged(one_wrong) == (False, 8)
