import ml_dtypes
import numpy as np
import pytest
import torch

import tolmodel
from tolmodel import NoUsefulTolerance, bf16, constant, fp16, lognormal, normal, uniform
from tolmodel.describe.any_input import any_input
from tolmodel.formats import as_format

NAMES = ["bfloat16", "float16", "float8_e4m3fn", "float8_e5m2", "float6_e3m2fn", "float4_e2m1fn"]


def grid(name):
    """Every finite value from zero up, according to ml_dtypes."""
    dtype = np.dtype(getattr(ml_dtypes, name, name))
    codes = np.arange(2 ** (ml_dtypes.finfo(dtype).bits - 1)).astype(f"u{dtype.itemsize}")
    with np.errstate(invalid="ignore"):
        values = codes.view(dtype).astype(np.float32)
    return values[np.isfinite(values)]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("rounding", ["nearest", "truncate", "stochastic"])
def test_any_input_pair_holds_in_every_cell_and_is_nearly_reached(name, rounding):
    low, high = grid(name)[:-1], grid(name)[1:]
    middle = low + (high - low) / 2
    worst = {
        "nearest": [(low, middle), (high, middle)],
        "truncate": [(low, np.nextafter(high, low))],
        "stochastic": [(low, np.nextafter(high, low)), (high, np.nextafter(low, high))],
    }[rounding]
    actual, expected = (torch.tensor(np.concatenate(side)) for side in zip(*worst, strict=True))
    tol = tolmodel.recommend("cast", name, rounding=rounding)
    torch.testing.assert_close(actual, expected, **tol)

    error, fmt = (actual - expected).abs().double(), as_format(name)
    relative = (error / expected)[expected >= fmt.smallest_normal].max()
    assert tol.rtol <= max(1.01 * relative, 1.002 * fmt.unit_roundoff)
    assert tol.atol <= 1.01 * error[expected < fmt.smallest_normal].max()
    assert tol.basis == "proved"


def test_half_an_ulp_catches_the_truncation_that_a_whole_one_misses():
    tol = tolmodel.recommend("cast", bf16)
    assert tol.rtol == pytest.approx(2**-8, rel=2e-3)
    assert tol.caught == ("zeros", "gain", "truncation")
    assert "truncation" in tolmodel.audit("cast", bf16, atol=0, rtol=2**-7).missed
    # Half an ULP in [16, 32) is 0.0625, so 0.06 fails 4% of those values.
    old = tolmodel.audit("cast", bf16, atol=0.06, rtol=0, inputs=uniform(16, 32), numel=1)
    assert old.flake_rate == pytest.approx(0.04, rel=1e-3)


@pytest.mark.parametrize("rounding", ["nearest", "truncate", "stochastic"])
@pytest.mark.parametrize(
    ("dtype", "inputs"),
    [(bf16, normal(100, 0.1)), (fp16, lognormal(-8, 1)), ("e4m3", normal(0, 0.02))],
)
def test_described_inputs_are_safe_and_tight(dtype, inputs, rounding):
    rng, fmt, rate = np.random.default_rng(0), as_format(dtype), 1e-2
    x = np.abs(inputs.sample(50_000, rng))
    error = np.abs(fmt.round(x, rounding, rng) - x)
    tol = tolmodel.recommend(
        "cast", dtype, rounding=rounding, inputs=inputs, numel=1, flake_rate=rate
    )
    assert np.mean(error > tol.atol + tol.rtol * x) < 1.2 * rate
    narrowest = min(
        max(np.quantile(error - rtol * x, 1 - rate), 0) + rtol * x.mean()
        for rtol in np.linspace(fmt.unit_roundoff, fmt.eps, 9)
    )
    assert tol.atol + tol.rtol * x.mean() < 1.1 * narrowest


@pytest.mark.parametrize("reference", ["rounded", "kernel", bf16, {"rounding": "truncate"}])
def test_two_casts_are_at_most_a_step_apart(reference):
    tol = tolmodel.recommend("cast", bf16, rounding="stochastic", reference=reference)
    values = torch.tensor(grid("bfloat16")).bfloat16()
    torch.testing.assert_close(values[1:], values[:-1], **tol)
    assert tol.rtol == 0.00782


def test_few_random_bits_do_not_widen_the_hard_bound():
    pairs = [tolmodel.recommend("cast", fp16, rounding="sr", random_bits=r) for r in (2, None)]
    assert tuple(pairs[0]) == tuple(pairs[1])
    assert "nearest" in pairs[0].missed


@pytest.mark.parametrize("shape", [(7,), (3, 300_000), (600, 600)])
def test_the_tests_own_tensor(shape):
    x = 0.02 * torch.randn(shape, generator=torch.Generator().manual_seed(0)).t()
    tol = tolmodel.recommend("cast", "e4m3", inputs=x)
    error = (x.to(torch.float8_e4m3fn).float() - x).abs()
    used = (error / (tol.atol + tol.rtol * x.abs())).max()
    assert used <= 1
    assert used > 0.9 or (tol.atol, tol.rtol) == (0, 2**-4)  # The floor, which cannot be narrower.
    assert tol.problem.numel == x.numel()


@pytest.mark.filterwarnings("ignore::tolmodel.ToleranceWarning")
def test_an_empty_tensor_gets_the_floor():
    assert tuple(tolmodel.recommend("cast", bf16, inputs=np.zeros((0, 3), "f"))) == (0, 0.00391)


def test_overflow_is_refused_at_the_promised_rate():
    assert tolmodel.recommend("cast", "e4m3", inputs=normal(0, 100), numel=1, flake_rate=1e-3).rtol
    assert tolmodel.recommend("cast", "e4m3", inputs=uniform(0, 448), rounding="sr").rtol
    for inputs in (normal(0, 100), constant(1e300), np.array([1, 500.0])):
        with pytest.raises(NoUsefulTolerance, match="overflows"):
            tolmodel.recommend("cast", "e4m3", inputs=inputs)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"inputs": np.array([1, np.nan])}, "NaN"),
        ({"inputs": np.arange(3)}, "integer"),
        ({"random_bits": 4}, "needs rounding='stochastic'"),
        ({"reference": fp16}, "another format"),
        ({"reference": {"order": "tree"}}, "rounding only"),
    ],
)
def test_bad_arguments_are_named(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        tolmodel.recommend("cast", bf16, **arguments)


@pytest.mark.parametrize("name", NAMES)
def test_any_input_fills_several_binades_without_overflow(name):
    x = any_input(as_format(name)).sample(1000, np.random.default_rng(0))
    assert 4 * x.min() < x.max() <= grid(name)[-1]


@pytest.mark.parametrize("name", ["bfloat16", "float16"])
@pytest.mark.parametrize("inputs", [uniform(2.5, 5.2), uniform(0, 5.6), normal()])
def test_a_described_truncation_holds_in_the_first_cell_of_a_binade(name, inputs):
    tol = tolmodel.recommend("cast", name, rounding="truncate", inputs=inputs)
    worst = np.nextafter(np.float32(4 * (1 + as_format(name).eps)), np.float32(0))
    assert 0.99 < (worst - 4) / (tol.atol + tol.rtol * worst) <= 1
