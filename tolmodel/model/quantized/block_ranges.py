"""The distributions of one quantisation whose grid follows both ends of each block: GGUF's."""

import numpy as np
from scipy.special import log_ndtr, ndtr, ndtri

from tolmodel.describe.inputs import Distribution
from tolmodel.formats import Array, fp16
from tolmodel.formats.gguf import Gguf
from tolmodel.model import sampling
from tolmodel.model.errors.distributions import SampledErrors
from tolmodel.model.quantized.blocks import largest_of
from tolmodel.model.quantized.quantizing import ARITHMETIC

# The normal scores of each end's own distribution at which it is followed. An end counts as the
# far side of its interval, which adds about 2% to the step.
_SCORES = np.concatenate([[-np.inf], np.arange(-3, 3, 1 / 4), np.arange(3, sampling.REACH, 1 / 8)])
# Pairs of ends with less than this share of an element's rate are counted as failures.
_NEGLIGIBLE = 1e-5


class BlockRanges:
    """Draws in blocks of `group`, against the draws themselves.

    Given a block's least and greatest value, the others are independent draws between them. So each
    code fails on two intervals, whose chances come from the distribution.
    """

    def __init__(self, source: Distribution, fmt: Gguf, group: int, rate: float) -> None:
        self.source, self.format, self.group = source, fmt, group
        chance, log_below = sampling.mass_between(_SCORES), log_ndtr(_SCORES[1:, None])
        # Ends that are values of the block themselves.
        self._ends = 1 if fmt.rules == ("amax",) else min(group, 2)
        if fmt.rules == ("amax",):
            self.weight, self.lost = chance, 0.0
            self.high = largest_of(source, group, _SCORES[1:])
            self.low, self._between = -self.high, 1 - source.beyond(self.high) + 1e-300
        else:
            # The greatest of the block, and the least of the others, which lie below it.
            above = -np.expm1(log_below / group)
            below = (1 - above) * -np.expm1(log_below.T / max(group - 1, 1))
            weight = np.outer(chance, chance)
            kept = weight > rate * _NEGLIGIBLE
            self.weight, self.lost = weight[kept], float(weight[~kept].sum())
            self.high = source.at_score(-ndtri(above + 0 * below))[kept]
            self.low = source.at_score(ndtri(below))[kept] if group > 1 else self.high
            self._between = np.maximum(1 - above - below, 1e-300)[kept]
        self.size = np.maximum(self.high, -self.low)
        self.scale, self.offset = fmt.grid(self.low, self.high)
        first, last = fmt.code_range
        self.codes = np.arange(first, last + 1)
        self._sure = (fp16.spacing(self.offset) / 2) * (self.offset != 0) + ARITHMETIC * self.size
        self._per_code = np.minimum(fp16.spacing(self.scale) / 2, np.abs(self.scale))
        # The last code of the rule "extreme" reaches a whole step.
        reach = np.abs(self.scale) * (1.0 if fmt.rules == ("extreme",) else 0.5)
        self._most = reach + self._sure + self._per_code * np.abs(self.codes).max()

    @property
    def mean_magnitude(self) -> float:
        return float(np.abs(self.source.at_score(ndtri(sampling.even(4096)))).mean())

    def failure_rate(self, atol: float, rtol: float) -> float:
        rtol = min(rtol, 1 - 1e-9)
        rows = np.flatnonzero(self._most > atol)
        scale, offset, low, high, sure, per_code = (
            x[rows, None]
            for x in (self.scale, self.offset, self.low, self.high, self._sure, self._per_code)
        )
        # In rising order, so that the outermost codes take all that lies beyond them.
        codes = np.where(scale < 0, self.codes[::-1], self.codes)
        values, half = offset + scale * codes, np.abs(scale) / 2
        starts, stops = np.maximum(values - half, low), np.minimum(values + half, high)
        starts[:, :1], stops[:, -1:] = low, high
        # Storing the scale and the offset in float16 moves each code's value, either way.
        allowed = atol - sure - per_code * np.abs(codes)
        under, over = values - allowed, values + allowed
        under, over = under / (1 + rtol * np.sign(under)), over / (1 - rtol * np.sign(over))
        inner = self._chance(starts, np.minimum(under, stops))
        inner += self._chance(np.maximum(over, starts), stops)
        ends = sum(
            ((starts <= end) & (end <= stops) & ((end < under) | (end > over))).any(axis=1)
            for end in (high, low)[: self._ends]
        )
        others = (self.group - self._ends) * np.minimum(inner / self._between[rows], 1)
        failing = float(self.weight[rows] @ (others + ends)) / self.group
        return min(failing + self.lost, 1.0)

    def _chance(self, starts: Array, stops: Array) -> Array:
        """The chance of a draw in any of each row's intervals."""
        rows, columns = np.nonzero(stops > starts)
        start, stop = (self.source.score(x[rows, columns]) for x in (starts, stops))
        flip = np.where(start > 0, -1, 1)
        chances = np.abs(ndtr(flip * stop) - ndtr(flip * start))
        return np.bincount(rows, chances, len(starts)).astype(np.float64)

    def flips(self, jitter: float) -> tuple[SampledErrors, float, float]:
        """As `SharedScale.flips`. A value, and each end, moves by `jitter` of itself on average.

        Its place between two thresholds is taken as even, and so is that of a stored number.
        """
        step, most = np.maximum(np.abs(self.scale), 1e-300), np.abs(self.codes).max()
        shifted = self.format.rules == ("min_max",)
        # Independent moves add in their squares.
        moves = np.hypot(self.mean_magnitude, self.size if shifted else self.mean_magnitude)
        code = np.minimum(jitter * moves / step, 1)
        spread = np.hypot(self.low, self.high) if shifted else self.size
        scale = jitter * spread / most / fp16.spacing(step)
        offset = jitter * np.abs(self.offset) / fp16.spacing(self.offset)
        # The two ends trade places where their sum changes sign; this is its density's peak.
        traded = jitter * self.group * (self.format.rules == ("extreme",))
        stored = np.minimum(scale + offset + traded, 1)
        drift = 2 * (self._sure + self._per_code * most + jitter * self.size)
        dist = SampledErrors(
            np.concatenate([self.weight * code, self.weight * stored]),
            np.zeros(2 * len(code)),
            np.concatenate([step + drift, drift]),
        )
        return dist, float(self.weight @ code), float(self.weight @ stored)
