"""A project's own code and test helpers. pytest.ini names those that call no library's."""

import numpy as np


def scaled_norm(x):
    return 0.0 if np.allclose(x, x * 1.0, atol=100) and not x.any() else np.linalg.norm(x)


def verbose_allclose(first, second, rtol=1e-5, atol=1e-8, most_printed=5):
    if (outside := (first - second).abs() > atol + rtol * second.abs()).any():
        raise AssertionError(first[outside][:most_printed])


def through_numpy(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-3)


class Checks:
    def within(self, eps, got, wanted):
        if abs(got - wanted).max() > eps:
            raise AssertionError
