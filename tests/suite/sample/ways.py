"""Each way to compare, with its own pass rule. A comment that ends a line names the finding due."""

# ruff: noqa: PT009
import math
import unittest

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax._src import test_util as jtu
from project import Checks, scaled_norm, through_numpy
from project import verbose_allclose as close
from torch.testing._internal import common_utils

X = np.linspace(1, 2, 50)
T = torch.from_numpy(X)
# In every call below, this error is 90% of what is allowed.
NEAR, NEAR_T = X + 9e-4, T + 9e-4


def test_predicates():
    assert NEAR_T.allclose(T, 0, 1e-3)  # close_to_flaking
    assert torch.isclose(NEAR_T, T, rtol=0, atol=1e-3).all()  # close_to_flaking
    assert NEAR_T.isclose(other=T, rtol=5e-4, atol=5e-4).all()  # close_to_flaking
    assert np.allclose(NEAR, X, 0, 1e-3)  # close_to_flaking
    assert np.all(np.isclose(NEAR, X, rtol=1e-3, atol=0))  # close_to_flaking
    assert jnp.allclose(jnp.asarray(NEAR), jnp.asarray(X), 0, 1e-3)  # close_to_flaking
    assert jnp.isclose(X * 1e-9, X * 1e-9).all()  # cannot_fail


def test_the_larger_of_two_limits():
    assert pytest.approx(X, abs=1e-3, rel=5e-4) == NEAR  # close_to_flaking
    assert pytest.approx([1.0, 2.0], abs=1e-3) == [1.0009, 2.0]  # close_to_flaking
    assert pytest.approx({"a": 1.0}, rel=1e-3) == {"a": 1.0009}  # close_to_flaking
    assert float(X[0] * 1e-9) == pytest.approx(1e-9, abs=1e-6)  # cannot_fail
    assert math.isclose(1.0009, 1.0, rel_tol=1e-3, abs_tol=1e-3)  # close_to_flaking
    assert X[0] != pytest.approx(2)


def test_digits():
    np.testing.assert_almost_equal(X + 1.35e-3, X, 3)  # close_to_flaking
    np.testing.assert_array_almost_equal(X + 1.35e-6, X)  # close_to_flaking
    np.testing.assert_approx_equal(200.9, 200.0, significant=3)  # close_to_flaking
    unittest.TestCase().assertAlmostEqual(1.00045, 1.0, places=3)  # close_to_flaking


def test_limits_on_a_difference():
    assert (NEAR_T - T).abs().max() < 1e-3  # close_to_flaking
    assert (NEAR_T - T).abs().max().item() <= 2 * (T + 5e-4 - T).abs().max()  # close_to_flaking
    assert np.max(np.abs(X * 1e-6 - X * 1e-6)) < 1e-3, "too far"  # cannot_fail
    assert (abs(NEAR - X) < 1e-3).all()  # close_to_flaking
    difference = NEAR_T - T
    worst = torch.max(difference.abs()).item()
    unittest.TestCase().assertLess(worst, 1e-3)  # close_to_flaking
    assert (NEAR_T - T).abs().max() > 1e-6
    assert (NEAR_T - T).norm() < 100


def test_an_operand_is_evaluated_once():
    values = iter([NEAR, X, 2e-3])
    assert abs(next(values) - next(values)).max() < next(values)


def test_sides_that_have_changed_since_are_not_judged():
    changing = NEAR.copy()
    worst = abs(changing - X).max()
    changing += 1e-3
    assert worst < 2e-3


class TestTorch(common_utils.TestCase):
    precision = 1e-3

    def test_its_own_floor(self):
        self.assertEqual(NEAR_T, T)  # close_to_flaking
        self.assertEqual([T, "a"], [T, "a"], atol=3, rtol=0)  # cannot_fail

    def test_unseen_integers(self):
        self.assertEqual(T.shape, (50,))


def test_check_close_multiplies_the_limits_by_the_size():
    a = np.random.default_rng(0).standard_normal((64, 64)).astype(jnp.bfloat16)
    expected = jnp.asarray(a) @ a
    jtu.check_close(0 * expected, expected, atol=1e-3, rtol=2**-7)  # cannot_fail


class TestJax(jtu.JaxTestCase):
    def test_all_close(self):
        self.assertAllClose([NEAR], [X], atol=1e-3, rtol=1e-9)  # close_to_flaking


def test_the_projects_helpers():
    close(NEAR_T, T, 0, 1e-3)  # close_to_flaking
    Checks().within(1e-3, NEAR, X)  # close_to_flaking
    through_numpy(NEAR, X)  # close_to_flaking


def test_unseen_logic_of_the_code_under_test():
    assert scaled_norm(X) > 0
    assert jax.jit(jnp.allclose)(X, X)


def test_equality_only():
    assert torch.equal(T, T)
    np.testing.assert_array_equal(X, X)
