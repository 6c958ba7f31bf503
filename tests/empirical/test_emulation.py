"""The emulators against exact rational arithmetic, rounded by the definition."""

import math
from fractions import Fraction
from functools import reduce

import numpy as np
import pytest
import torch

from tolmodel import bf16, blocked, fp16, fp32, fp64
from tolmodel.describe.kernel import Kernel
from tolmodel.empirical import emulation, tensor_core
from tolmodel.empirical.arithmetic import exact_sum, products
from tolmodel.formats import as_format
from tolmodel.platforms import hardware

E4M3 = as_format("e4m3")


def step(x, fmt):
    exponent = math.frexp(x)[1] - 1
    exponent -= Fraction(2) ** exponent > abs(x)
    return Fraction(2) ** (max(exponent, fmt.min_exponent) + 1 - fmt.precision)


def rounded(x, fmt, rounding="nearest"):
    return (round if rounding == "nearest" else math.trunc)(x / step(x, fmt)) * step(x, fmt)


def runs(terms, size):
    return [terms[start : start + size] for start in range(0, len(terms), size)]


def oracle(terms, order, fmt, rounding="nearest"):
    def chain(run):
        return reduce(lambda total, term: rounded(total + term, fmt, rounding), run, 0)

    if order == "sequential":
        return chain(terms)
    if order != "tree":
        return chain([chain(run) for run in runs(terms, order.size)])
    while len(terms) > 1:
        terms = [chain(pair) if len(pair) == 2 else pair[0] for pair in runs(terms, 2)]
    return chain(terms)


def draw(fmt, shape, rng):
    return fmt.round(rng.standard_normal(shape) * 2.0 ** rng.integers(-12, 3, shape))


@pytest.mark.parametrize("order", ["sequential", "tree", blocked(4)], ids=str)
@pytest.mark.parametrize("rounding", ["nearest", "truncate"])
@pytest.mark.parametrize(
    ("dtype", "accum"), [(bf16, bf16), (fp16, fp16), (bf16, fp32), (fp32, fp32), (fp64, fp64)]
)
@pytest.mark.parametrize("multiplied", [False, True])
def test_sums_are_bit_exact(order, rounding, dtype, accum, multiplied):
    rng = np.random.default_rng(0)
    a, b = draw(dtype, (2, 6, 23), rng)
    b = b if multiplied else np.ones_like(a)
    terms = products(a, b, dtype) if multiplied else a
    exact = [
        [Fraction(x) * Fraction(y) for x, y in zip(*row, strict=True)]
        for row in zip(a, b, strict=True)
    ]
    kernel = Kernel(accum, accum, accum, order, accum_rounding=rounding)
    assert emulation.reduce(terms, kernel).tolist() == [
        oracle(row, order, accum, rounding) for row in exact
    ]
    for high, low, row in zip(*exact_sum(terms), exact, strict=True):
        assert abs(Fraction(high) + Fraction(low) - sum(row)) < 1e-28


@pytest.mark.parametrize("order", ["sequential", "tree"])
def test_split_sums_are_stored_and_added_in_reduce_dtype(order):
    terms = draw(fp16, (20, 22), np.random.default_rng(0))
    expected = [
        oracle([rounded(oracle(run, order, fp32), bf16) for run in runs(row, 6)], order, bf16)
        for row in ([Fraction(x) for x in row] for row in terms)
    ]
    assert emulation.reduce(terms, Kernel(bf16, fp32, bf16, order, split_k=4)).tolist() == expected


def test_a_sum_is_not_rounded_twice():
    just_above_a_tie = np.array([[1.0, 2.0**-24 + 2.0**-70]])
    assert emulation.reduce(just_above_a_tie, Kernel(fp32, fp32, fp32, "tree")) == 1 + 2.0**-23
    truncating = Kernel(fp32, fp32, fp32, "tree", accum_rounding="truncate")
    assert emulation.reduce(np.array([[1.0, -(2.0**-70)]]), truncating) == 1 - 2.0**-24


@pytest.mark.parametrize("fmt", [bf16, fp64])
def test_a_stochastic_accumulator_keeps_terms_that_nearest_loses(fmt):
    terms = np.tile([1.0] + [fmt.eps / 8] * 16, (4000, 1))
    kernel = Kernel(fmt, fmt, fmt, "sequential", accum_rounding="stochastic")
    steps = (emulation.reduce(terms, kernel, np.random.default_rng(0)) - 1) / fmt.eps
    assert steps.mean() == pytest.approx(2, abs=0.1)


@pytest.mark.parametrize("order", ["sequential", "tree", blocked(4)], ids=str)
def test_each_prefix_of_a_scan_is_a_sum(order):
    terms, kernel = draw(bf16, (50, 16), np.random.default_rng(0)), Kernel(bf16, bf16, bf16, order)
    prefixes = emulation.scan(terms, kernel)
    for n in range(1, 17):
        assert (prefixes[:, n - 1] == emulation.reduce(terms[:, :n], kernel)).all()


def test_torchs_index_add_is_the_sequential_narrow_sum():
    terms = draw(bf16, (50, 40), np.random.default_rng(0))
    source, index = torch.tensor(terms).bfloat16().flatten(), torch.arange(50).repeat_interleave(40)
    real = source.new_zeros(50).index_add_(0, index, source).tolist()
    assert emulation.reduce(terms, Kernel(bf16, bf16, bf16, "sequential")).tolist() == real


@pytest.mark.parametrize(
    ("fmt", "draws", "published"),
    [
        (bf16, "standard_normal", 4.4e-6),
        (bf16, "random", 1.1e-5),
        (E4M3, "standard_normal", 1.3e-3),
        (E4M3, "random", 6.6e-2),
    ],
)
def test_the_emulated_h100_has_its_documented_error(fmt, draws, published):
    a, b = fmt.round(getattr(np.random.default_rng(0), draws)((2, 300, 4096)))
    kernel, exact = Kernel(fp32, fp32, fp32, fast_accum=True), (a * b).sum(-1)
    error = tensor_core.reduce(a, b, (fmt, fmt), kernel, hardware.tensor_core("h100", fmt)) - exact
    assert np.linalg.norm(error) / np.linalg.norm(exact) == pytest.approx(published, rel=0.2)
