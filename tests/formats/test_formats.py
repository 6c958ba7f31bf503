"""The formats, on every code point, against ml_dtypes, gfloat and mpmath."""

import gfloat
import gfloat.formats
import jax.numpy as jnp
import ml_dtypes
import mpmath
import numpy as np
import pytest
import torch

import tolmodel
from tolmodel import bf16, fp16, fp32, fp64, tf32, ulp, ulp_distance
from tolmodel.formats import FORMATS, as_format

NARROW = [name for name in FORMATS if name not in ("tf32", "float32", "float64")]
WITH_ZERO = [name for name in NARROW if "e8m0" not in name]
GFLOAT = {
    "bfloat16": gfloat.formats.format_info_bfloat16,
    "float16": gfloat.formats.format_info_binary16,
    "float8_e4m3fn": gfloat.formats.format_info_ocp_e4m3,
    "float8_e5m2": gfloat.formats.format_info_ocp_e5m2,
    "float6_e2m3fn": gfloat.formats.format_info_ocp_e2m3,
    "float6_e3m2fn": gfloat.formats.format_info_ocp_e3m2,
    "float4_e2m1fn": gfloat.formats.format_info_ocp_e2m1,
}


def scalar_type(name):
    return getattr(ml_dtypes, name, None) or getattr(np, name)


def code_points(name):
    """Every finite value, ascending, as ml_dtypes decodes it."""
    dtype = np.dtype(scalar_type(name))
    codes = np.arange(2 ** ml_dtypes.finfo(dtype).bits).astype(f"u{dtype.itemsize}")
    with np.errstate(invalid="ignore"):
        decoded = codes.view(dtype).astype(np.float64)
    return np.unique(decoded[np.isfinite(decoded)])


def within_cells(points):
    """Each point, each tie and both its sides: all exact in float32, so nothing rounds twice."""
    return (points[:-1, None] + np.diff(points)[:, None] * [0, 0.25, 0.49609375, 0.5, 0.75]).ravel()


def test_every_format_of_ml_dtypes_is_known():
    assert {name for name in dir(ml_dtypes) if name.startswith(("float", "bfloat"))} <= set(FORMATS)


@pytest.mark.parametrize("name", [*WITH_ZERO, "float32", "float64"])
def test_limits(name):
    fmt, info = FORMATS[name], ml_dtypes.finfo(scalar_type(name))
    for limit in ("eps", "max", "smallest_normal", "smallest_subnormal"):
        assert getattr(fmt, limit) == float(getattr(info, limit)), limit


@pytest.mark.parametrize("name", NARROW)
def test_code_points_are_fixed_and_one_step_apart(name):
    fmt, points = FORMATS[name], code_points(name)
    assert np.array_equal(fmt.round(points), points)
    assert np.array_equal(fmt.value_at(fmt.index(points)), points)
    assert np.array_equal(ulp_distance(points, points[0], name), np.arange(len(points)))
    assert np.array_equal(ulp_distance(points[0], points, name), np.arange(len(points)))
    upward = points[points >= 0]
    for x in (upward[:-1], -upward[:-1], upward[:-1] + np.diff(upward) * 0.75):
        assert np.array_equal(ulp(x, name), np.diff(upward))


@pytest.mark.parametrize("name", WITH_ZERO)
def test_nearest_agrees_with_ml_dtypes(name):
    x = within_cells(code_points(name))
    assert np.array_equal(FORMATS[name].round(x), x.astype(scalar_type(name)).astype(np.float64))


@pytest.mark.parametrize("name", GFLOAT)
@pytest.mark.parametrize(
    ("rounding", "mode"),
    [("nearest", gfloat.RoundMode.TiesToEven), ("truncate", gfloat.RoundMode.TowardZero)],
)
def test_rounding_agrees_with_gfloat(name, rounding, mode):
    x = within_cells(code_points(name))
    x = np.concatenate([x, np.nextafter(x, 0)])
    assert np.array_equal(
        FORMATS[name].round(x, rounding), gfloat.round_ndarray(GFLOAT[name], x, mode)
    )


@pytest.mark.parametrize("name", ["bfloat16", "float16", "float8_e5m2", "float32"])
def test_overflow_starts_half_a_step_above_the_largest_value(name):
    fmt = FORMATS[name]
    edge = fmt.max + ulp(fmt.max, fmt) / 2
    assert list(fmt.round([np.nextafter(edge, 0), edge, -edge])) == [fmt.max, np.inf, -np.inf]
    assert np.array_equal(fmt.round([np.inf, np.nan]), [np.inf, np.nan], equal_nan=True)


@pytest.mark.parametrize("x", [1.3, -77.7, 3e-40])
def test_stochastic_rounding_takes_a_neighbour_without_bias(x):
    draws = bf16.round(np.full(40_000, x), "stochastic", np.random.default_rng(0))
    low, high = np.unique(draws)
    assert low < x < high
    assert high - low == ulp(x, bf16)
    assert abs(draws.mean() - x) < 5 * (high - low) / 2 / np.sqrt(draws.size)


@pytest.mark.parametrize("fmt", [tf32, fp32, fp64], ids=str)
def test_wide_formats_agree_with_mpmath(fmt):
    rng = np.random.default_rng(1)
    exponents = rng.integers(fmt.min_exponent, -fmt.min_exponent, 300)
    for x in np.ldexp(rng.uniform(1, 2, 300), exponents) * rng.choice([-1, 1], 300):
        with mpmath.workprec(fmt.precision):
            rounded = +mpmath.mpf(float(x))
        assert fmt.round(x) == float(rounded)
        step = float(mpmath.ldexp(1, mpmath.frexp(float(x))[1] - fmt.precision))
        assert ulp(x, fmt) == step
        assert ulp_distance(x, float(rounded) + np.sign(x) * ulp(float(rounded), fmt), fmt) == 1


@pytest.mark.parametrize(("fmt", "bits"), [(fp32, np.int32), (fp64, np.int64)], ids=str)
def test_the_index_of_a_wide_value_is_its_bit_pattern(fmt, bits):
    dtype = np.dtype(fmt.name)
    largest = np.array(fmt.max, dtype).view(bits)
    codes = np.append(np.random.default_rng(2).integers(largest, size=2000), [0, 1, largest])
    x = codes.astype(bits).view(dtype)
    assert np.array_equal(fmt.index(x), codes)
    assert np.array_equal(fmt.value_at(-codes), -x)
    assert ulp_distance(-fmt.max, fmt.max, fmt) == 2 * int(largest)


def test_scalars_give_plain_numbers_and_tensors_give_arrays():
    assert (type(ulp(8, bf16)), ulp(8, bf16), ulp(0, fp16)) == (float, 0.0625, 2.0**-24)
    assert (type(ulp_distance(-0.0, 0.0, bf16)), ulp_distance(-0.0, 0.0, bf16)) == (int, 0)
    x = torch.tensor([1.0, 8.0], dtype=torch.bfloat16, requires_grad=True)
    assert ulp(x, x.dtype).tolist() == [2**-7, 2**-4]
    assert ulp_distance(x, jnp.array([2.0, 8.0], jnp.bfloat16), "bf16").tolist() == [128, 0]


@pytest.mark.parametrize(
    ("x", "cause"), [(np.nan, "NaN"), (np.inf, "overflows"), (7e4, "overflows")]
)
def test_values_off_the_grid_are_refused(x, cause):
    with pytest.raises(ValueError, match=cause):
        ulp(x, fp16)
    with pytest.raises(ValueError, match=cause):
        ulp_distance(1.0, [1.0, x], fp16)


@pytest.mark.parametrize("name", [*NARROW, "float32", "float64"])
def test_every_library_spells_it(name):
    spellings = [
        name,
        name.upper(),
        f"torch.{name}",
        scalar_type(name),
        np.dtype(scalar_type(name)),
    ]
    spellings += [getattr(library, name) for library in (torch, jnp) if hasattr(library, name)]
    assert {as_format(spelling) for spelling in spellings} == {FORMATS[name]}


@pytest.mark.parametrize(
    ("spelling", "name"),
    [
        ("BF16", "bfloat16"),
        ("half", "float16"),
        (torch.float, "float32"),
        ("torch.float", "float32"),
        (float, "float64"),
        ("double", "float64"),
        (tolmodel.tf32, "tf32"),
        ("e4m3", "float8_e4m3fn"),
        ("fp8-e5m2", "float8_e5m2"),
    ],
)
def test_short_names(spelling, name):
    assert as_format(spelling).name == name


@pytest.mark.parametrize(
    ("spelling", "cause"),
    [
        ("fp8", "ambiguous.*float8_e4m3fn.*float8_e5m2"),
        ("float", "ambiguous"),
        (torch.int32, "integer"),
        (np.uint8, "integer"),
        (torch.complex64, "complex"),
        ("bflaot16", "Did you mean 'bfloat16'"),
        (16, "dtype or its name"),
    ],
)
def test_bad_spellings_name_the_cause(spelling, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        as_format(spelling)
