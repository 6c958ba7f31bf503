"""The larger-of pairs, under the real pytest.approx and math.isclose, on torch's kernels."""

import math

import numpy as np
import pytest
import torch

import tolmodel

ROWS, RATE = 40_000, 1e-3
LIMIT = ROWS * RATE + 4 * math.sqrt(ROWS * RATE)


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def ring(x):
    return sum(x.unbind(-1))


def failures(actual, expected, tol):
    """By each real function. Only elements that a far smaller band rejects are worth a call."""
    actual, expected = actual.double().numpy(), expected.double().numpy()
    atol, rtol = tol.larger_of()
    near = np.abs(actual - expected) > np.maximum(atol, rtol * np.abs(expected)) * 0.9
    pairs = list(zip(actual[near].tolist(), expected[near].tolist(), strict=True))
    return (
        sum(a != pytest.approx(e, **tol.for_approx()) for a, e in pairs),
        sum(not math.isclose(a, e, **tol.for_isclose()) for a, e in pairs),
    )


@pytest.mark.parametrize(
    ("dtype", "accum", "reference", "mean"),
    [
        (torch.float32, torch.float32, "exact", 0),
        (torch.float32, torch.float32, "exact", 1),
        (torch.bfloat16, torch.bfloat16, "exact", 0),
        (torch.float16, torch.float16, "kernel", 0.2),
        (torch.float16, torch.float32, "exact", 0),
    ],
)
def test_a_fitted_pair_is_safe_and_tight(dtype, accum, reference, mean):
    x = (randn(ROWS, 64) + mean).to(dtype)
    actual = ring(x.to(accum)).to(dtype)
    expected = x.double().sum(-1) if reference == "exact" else ring(x.flip(-1))
    test = dict(n=64, inputs=tolmodel.normal(mean), numel=1, flake_rate=RATE, reference=reference)
    tol = tolmodel.recommend("sum", dtype, accum_dtype=accum, order="sequential", **test)
    assert max(failures(actual, expected, tol)) <= LIMIT
    atol, rtol = tol.larger_of()
    halved = np.maximum(atol, rtol * expected.double().abs().numpy()) / 2
    assert ((actual.double() - expected).abs().numpy() > halved).sum() > LIMIT


def test_the_plain_pair_is_not_safe_under_approx():
    x = randn(ROWS, 8).bfloat16()
    test = dict(world_size=8, order="sequential", reference="exact", numel=1, flake_rate=RATE)
    tol = tolmodel.recommend("all_reduce", "bf16", **test)
    actual, expected = ring(x), x.double().sum(-1)
    plain = (actual - expected).abs() > (tol.rtol * expected.abs()).clamp(min=tol.atol)
    assert plain.sum() > LIMIT >= max(failures(actual, expected, tol))


def test_a_cast_keeps_its_pair_for_every_value():
    x = torch.logspace(-9, 4.8, ROWS)
    tol = tolmodel.recommend("cast", "fp16")
    assert dict(**tol.larger_of()) == dict(**tol)
    assert failures(x.half(), x, tol) == (0, 0)


@pytest.mark.parametrize("inputs", [{}, {"inputs": tolmodel.uniform(0, 1e-3)}])
def test_a_converted_pair_covers_a_mean_of_stochastic_roundings(inputs):
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 1e-3, ROWS).astype(np.float32).astype(float)
    step = np.spacing(x.astype(np.float16)).astype(float)
    below = np.floor(x / step)
    mean = step * (below + rng.binomial(1000, x / step - below) / 1000)
    tol = tolmodel.recommend("sr_mean", "fp16", n=1000, numel=ROWS, **inputs)
    assert failures(torch.tensor(mean).float(), torch.tensor(x), tol) == (0, 0)
    atol, rtol = tol.larger_of()
    assert np.max(np.abs(mean - x) / np.maximum(atol, rtol * x)) > 0.4
