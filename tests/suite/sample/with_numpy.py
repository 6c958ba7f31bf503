"""A suite for the audit to watch. A comment that ends a line names the findings due there."""

import pickle
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tolmodel

X = np.linspace(1, 2, 50)
assert_allclose(X, X)


def hidden_helper(actual, expected):
    __tracebackhide__ = True
    assert_allclose(actual, expected, atol=10)


def test_findings():
    assert_allclose(X * 1e-6, X * 1e-6, atol=1e-3)  # cannot_fail
    assert_allclose(X, X, 0, 0.6)  # cannot_fail
    assert_allclose(1j * X, desired=1j * X, atol=3)  # cannot_fail
    hidden_helper([1, 2], [1, 2])  # cannot_fail
    assert_allclose(X + 1e-9, X, 1e-3)  # loose
    assert_allclose([np.inf, 1], [np.inf, 1], atol=5)  # loose
    assert_allclose(X * (1 + 9e-6), X, rtol=1e-5)  # close_to_flaking
    assert_allclose(X.astype("f2"), X.astype("f2"), rtol=1e-5)  # under_ulp
    assert_allclose([np.nan, 1.0, 2 + 1.9e-7], [np.nan, 1.0, 2.0])  # close_to_flaking


def test_sound_assertions():
    assert_allclose(X * (1 + 1e-4), X, rtol=1e-3)
    assert_allclose(X.astype("f4"), X.astype("f4"))
    assert_allclose(X * 1e-17, 0, atol=1e-14)
    assert_allclose(0, 1e-9, atol=1e-8)
    assert_allclose(np.zeros(3), [1e-17, 0, -3e-17], atol=1e-14)
    assert_allclose(X, X, rtol=0, atol=0)
    assert_allclose(np.arange(3, dtype="u1"), [0, 1, 2], rtol=1e-3)
    assert_allclose([], [])
    assert_allclose(np.ma.array([1.0, 5.0], mask=[0, 1]), [1.0, 2.0])
    for scale in (1e-9, 1):
        assert_allclose(X * scale + 1e-7, X * scale, atol=1e-6)


@pytest.mark.parametrize("scale", [1e-9, 1])
def test_one_blind_case(scale):
    assert_allclose(X * scale + 1e-7, X * scale, atol=1e-6)  # cannot_fail


def test_meant_to_fail():
    with pytest.raises(AssertionError, match="Not equal"):
        assert_allclose(X.astype("f2") + np.float16(0.002), X.astype("f2"), rtol=1e-5)
    with pytest.raises(TypeError, match="assert_allclose"):
        assert_allclose(X)


def test_fails():
    assert_allclose(X.astype("f2") + np.float16(0.002), X.astype("f2"), rtol=1e-5)  # under_ulp


def test_nothing_else_changes():
    with warnings.catch_warnings(), np.errstate(all="raise"):
        warnings.simplefilter("error")
        assert_allclose([0, 1 + 1e-8], [0, 1])
    assert pickle.loads(pickle.dumps(assert_allclose)) is np.testing.assert_allclose


@pytest.mark.parametrize("rate", [1e-6, 1e-5])
def test_derived(rate):
    assert_allclose(X.astype("f2"), X, **tolmodel.recommend("cast", "fp16", flake_rate=rate))


def test_fails_with_a_tolerance():
    assert_allclose(X * 1.1, X, **tolmodel.recommend("cast", "bf16", flake_rate=1e-4))


def test_fails_with_equal_literals():
    tol = tolmodel.recommend("cast", "bf16")
    assert_allclose(X * 1.1, X, atol=float(str(tol.atol)), rtol=float(str(tol.rtol)))
