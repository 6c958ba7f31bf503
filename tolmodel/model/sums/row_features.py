"""The few figures of a given row of terms that its rounding error depends on."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from tolmodel.formats import Array, Format
from tolmodel.model.allowances import NOISE_DEVIATIONS

# Local structure is read from sums of this many neighbours, and strides up to _LANES are tried.
_NEIGHBOURS, _LANES = 16, 256
# In rows this short no order wanders beyond the scatter, and even errors that all agree stay
# within five deviations, so neither is measured.
_SHORT = 8
# Other periods are read from the spectrum of one row and segment in this many. Noise passes _PEAK
# times the mean power at one frequency in 1e12.
_SPECTRA, _PEAK = 8, 28
_SEGMENT = 2**17
_MOST_POINTS = 4096

# Reads columns start to stop of some rows, in float64.
Reader = Callable[[int, int], Array]


class Probe(NamedTuple):
    """Terms added to sums of up to `span` of them in `format`; cut toward zero, or to nearest."""

    format: Format
    span: int
    cut: bool
    # Whether the sums begin at the op's bias, which can swamp terms that their own sum would not.
    from_bias: bool = False


@dataclass(frozen=True)
class Features:
    """For each row. A larger figure never means a smaller error, so maxima are safe.

    total: |sum|. root: the root of the sum of squares. scatter: the same about the mean.
    wander: by how much the running sum's root mean square, in the worst of the contiguous,
        reversed, rotated and strided orders, exceeds what a shuffle of the terms would give.
    clumping: from 0 for shuffled terms to 1 where neighbours are equal.
    steadiness: the total over the scatter of its terms or of its stretches.
    coherence: for each probe, the bias as a share of n * u * (the partial sums' reach).
    """

    total: Array
    root: Array
    scatter: Array
    wander: Array
    clumping: Array
    steadiness: Array
    coherence: tuple[Array, ...] = ()

    def columns(self) -> list[Array]:
        return [*list(vars(self).values())[:-1], *self.coherence]

    @classmethod
    def shuffled(cls, total: Array, squares: Array, n: int, correction: float = 1.0) -> "Features":
        """Those of n terms in a random order. `correction` multiplies their squared scatter."""
        size, none = np.abs(total), np.zeros_like(total)
        scatter = np.sqrt(np.maximum(squares - total * total / n, 0) * correction)
        return cls(
            size, np.sqrt(squares), scatter, none, none, size / (scatter + 1e-18 * size + 1e-300)
        )

    @classmethod
    def from_columns(cls, columns: Sequence[Any]) -> "Features":
        return cls(*columns[:6], tuple(columns[6:]))  # type: ignore[call-arg]

    def reach(self, n: int, span: int) -> Array:
        """About the largest sum of `span` consecutive terms."""
        share = span / n
        ordered = np.minimum(2 * self.wander, self.root * share * math.sqrt(n))
        return self.total * share + self.scatter * math.sqrt(share) + ordered


def measure(
    read: Reader, n: int, probes: Sequence[Probe], unit: float, bias: Any = 0.0
) -> tuple[Array, Features]:
    """The signed sums and the features of rows of n terms, which `read` gives in `unit`s."""
    if n <= _SHORT:
        return _measure_short(read(0, n), len(probes))
    block = min(max(n // _NEIGHBOURS, 1), _NEIGHBOURS)
    lanes = min(2 ** max((n // 8).bit_length() - 1, 0), _LANES)
    stride = block * 2 ** math.ceil(math.log2(max(n / block / _MOST_POINTS, 1)))
    segment = max(_SEGMENT, stride)
    # Short rows are read once.
    whole = [read(0, n)] if n <= segment else None

    def segments() -> Any:
        return whole or (read(start, min(start + segment, n)) for start in range(0, n, segment))

    squares: Any = 0.0
    block_squares: Any = 0.0
    lane_sums: Any = 0.0
    stretches, periodic = [], 0.0
    for i, terms in enumerate(segments()):
        squares += np.einsum("ij,ij->i", terms, terms)
        blocks = _sums_of(terms, block)
        block_squares += np.einsum("ij,ij->i", blocks, blocks)
        stretches.append(_sums_of(blocks, stride // block))
        if i % _SPECTRA == 0:
            # A pattern comes from the layout, so what some rows show is taken for all.
            some = terms[::_SPECTRA]
            drift = _periodic_drift(some) / np.sqrt(_mean_square(some) + 1e-300)
            periodic = max(periodic, float(drift.max()))
        even = terms.shape[1] // lanes * lanes
        lane_sums += terms[:, :even].reshape(len(terms), -1, lanes).sum(axis=1)
    steps = np.hstack(stretches)
    running = np.cumsum(steps, axis=1)
    total = running[:, -1]
    spread = np.maximum(squares - total * total / n, 0) * n / max(n - 1, 1)
    shares = np.minimum(np.arange(1, steps.shape[1] + 1) * stride / n, 1)
    bridge = running - total[:, None] * shares
    uneven = np.diff(bridge, axis=1, prepend=0)

    # A rotation starts the bridge elsewhere; three variances is the worst for a sorted row.
    worst = np.maximum(_mean_square(running), _mean_square(total[:, None] - running))
    worst = np.maximum(worst, total * total / 3 + 3 * bridge.var(axis=1))
    worst = np.maximum(worst, (np.abs(total) / 2 + periodic * np.sqrt(n * squares)) ** 2 / 3)
    while lane_sums.shape[1] > 1:
        worst = np.maximum(worst, _mean_square(lane_sums) / 3)
        lane_sums = np.add(*np.hsplit(lane_sums, 2))
    wander = np.maximum(np.sqrt(worst) - np.abs(total) / math.sqrt(3) - np.sqrt(spread), 0)

    # For shuffled terms this ratio is chi-squared over its degrees of freedom; allow 5 deviations.
    scatter = np.sqrt(spread)
    ratio = (block_squares - total * total * block / n) / np.maximum(
        spread, 1e-12 * squares + 1e-300
    )
    clumping = np.clip((ratio - 1 - 5 * math.sqrt(2 * block / n)) / max(block - 1, 1), 0, 1)
    noise = np.minimum(scatter, np.sqrt(np.einsum("ij,ij->i", uneven, uneven)))
    steadiness = np.abs(total) / (noise + 1e-18 * np.abs(total) + 1e-300)
    plain = Features(np.abs(total), np.sqrt(squares), scatter, wander, clumping, steadiness)
    coherence = [
        _coherence(segments, n, plain, probe, unit, np.abs(bias) * probe.from_bias)
        for probe in probes
    ]
    return total, Features.from_columns([*plain.columns(), *coherence])


def _waves(terms: Array) -> Array:
    """The squared amplitude at each frequency above zero, where it stands out from noise."""
    count = terms.shape[1]
    if count < 4 * _PEAK:
        return np.zeros((len(terms), 1))
    power = np.abs(np.fft.rfft(terms.astype(np.float32), axis=1)[:, 1:])
    power *= power
    # The highest frequency has no mirror image to double it.
    power[:, -1] /= 1 if count % 2 else 4
    return power * (power > _PEAK * power.mean(axis=1, keepdims=True)) * (2 / count) ** 2


def _periodic_drift(terms: Array) -> Array:
    """How far a strided sum can drift for each term of the row, whatever the pattern's period.

    A wave of amplitude a and frequency f is constant at a stride of 1 / f or more, so a strided
    sum gains at most a * f for each term of the row.
    """
    waves = _waves(terms)
    frequencies = np.arange(1, waves.shape[1] + 1, dtype=waves.dtype) / terms.shape[1]
    return np.sqrt(waves @ frequencies**2).astype(np.float64)


def _measure_short(terms: Array, probes: int) -> tuple[Array, Features]:
    n = terms.shape[1]
    total, squares = terms @ np.ones(n), np.square(terms) @ np.ones(n)
    rows = Features.shuffled(total, squares, n, n / max(n - 1, 1))
    return total, replace(rows, coherence=(rows.wander,) * probes)


def _coherence(
    segments: Callable[[], Any], n: int, rows: Features, probe: Probe, unit: float, start: Any
) -> Array:
    """Round the terms onto the two coarsest grids that their sums reach, and add up the errors."""
    reach = np.maximum(rows.reach(n, probe.span), probe.format.smallest_normal / unit) + start
    top, bias = probe.format.spacing(reach * unit) / unit, np.zeros(len(reach))
    # Sorted terms can err one way in one stretch and the other way in the next.
    stretch = max(min(n, _SEGMENT) // 16, min(n, 64))
    apart = rows.wander > rows.scatter
    for step in (top, top / 2):
        parts, repeating = [], np.zeros(len(reach))
        for terms in segments():
            scaled = terms * (1 / step)[:, None]
            error = np.trunc(scaled) if probe.cut else np.rint(scaled)
            error -= scaled
            parts.append(_sums_of(error, stretch))
            if len(parts) == 1 and apart.any():
                # Errors that repeat with the pattern cancel in the row, but not at its stride.
                repeating[apart] = n * np.sqrt(_waves(error[apart]).sum(axis=1) / 2)
        sums, deviation = np.hstack(parts), math.sqrt(1 / 3 if probe.cut else 1 / 12)
        overall = np.abs(sums.sum(axis=1)) + repeating - NOISE_DEVIATIONS * deviation * math.sqrt(n)
        local = np.maximum(
            np.abs(sums) - 2 * NOISE_DEVIATIONS * deviation * math.sqrt(stretch), 0
        ).sum(axis=1)
        bias = np.maximum(bias, step * np.maximum(overall, local))
    return bias / (n * probe.format.unit_roundoff * reach)


def _sums_of(terms: Array, size: int) -> Array:
    """Sums of each `size` neighbours; the last may be short."""
    whole = terms.shape[1] // size * size
    sums = terms if size == 1 else terms[:, :whole].reshape(len(terms), -1, size) @ np.ones(size)
    if whole == terms.shape[1]:
        return sums
    return np.hstack([sums, terms[:, whole:].sum(axis=1, keepdims=True)])


def _mean_square(rows: Array) -> Array:
    return np.einsum("ij,ij->i", rows, rows) / rows.shape[1]
