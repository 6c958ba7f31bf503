"""Fixed, evenly spread points, so that the model is deterministic and touches no random state."""

from functools import cache, lru_cache

import numpy as np
from scipy.special import ndtr

from tolmodel.formats import Array

# How far out the model looks, in standard deviations: a chance of 7e-31.
REACH = 11.5
# Multiples of these irrationals, modulo 1, fill the unit cube evenly (Kronecker's sequence).
_STRIDES = np.array([(np.sqrt(5) - 1) / 2, *np.sqrt([2, 3, 7, 11, 13, 19, 23])])


def even(count: int, dimension: int = 0) -> Array:
    """`count` points spread over (0, 1), jointly so with those of the other dimensions."""
    return (0.5 + np.arange(1, count + 1) * _STRIDES[dimension]) % 1


def stretched_scores(share: Array) -> Array:
    """Scores from -REACH to REACH for shares in (0, 1).

    They are densest near zero, where most of the chance lies.
    """
    return np.sinh(np.arcsinh(REACH) * (2 * share - 1))


def stretched_density(z: Array) -> Array:
    """The density of `stretched_scores` at z, for an even share."""
    return (np.abs(z) <= REACH) / (2 * np.arcsinh(REACH) * np.hypot(1, z))


def normal_density(z: Array) -> Array:
    """The standard normal density."""
    return np.exp(-z * z / 2) / np.sqrt(2 * np.pi)


def mass_between(scores: Array) -> Array:
    """The normal chance between consecutive scores, accurate in both tails."""
    return np.where(scores[:-1] >= 0, -np.diff(ndtr(-scores)), np.diff(ndtr(scores)))


@lru_cache(maxsize=32)
def noise(rows: int, count: int, stream: int) -> Array:
    """Standard normal draws. The second half of each row mirrors the first, so means cancel."""
    half = np.random.default_rng(stream).standard_normal((rows, count // 2))
    return np.hstack([half, -half])


@cache
def bridge(rows: int, count: int) -> tuple[Array, Array]:
    """Uniform times, equal for the mirrored halves of `noise`, and a Brownian bridge at each."""
    times = np.tile(np.random.default_rng(rows).random((rows, count // 2)), 2)
    return times, np.sqrt(times * (1 - times)) * noise(rows, count, 5)
