"""Scenarios for attention on random q, k and v.

Given a query, its scores are independent, with a spread that follows its length. So a scenario is
a length, a row of order statistics, and a few draws of the values.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from tolmodel.describe.inputs import Distribution, Normal
from tolmodel.formats import Array, Format, fp64
from tolmodel.model import sampling
from tolmodel.model.layers.attention import Queries
from tolmodel.model.layers.norms import wide_scores
from tolmodel.model.layers.rows import SCENARIOS, Rows, ranked_scores
from tolmodel.model.sums.partial_sums import PartialSums
from tolmodel.model.sums.terms import Terms, operand_terms

# Draws of the values for each row, and how many of its first keys have values that reach far out.
_DRAWS, _LEADING = 5, 3


def row_lengths(seq_len: int, causal: bool) -> dict[int, float]:
    """The lengths that stand for all rows, longest first, and their shares.

    Short rows err most by their weights, and long ones by their sums, so the rows between two
    listed lengths are shared between both.
    """
    if not causal:
        return {seq_len: 1.0}
    lengths = [seq_len]
    while lengths[-1] > 1:
        lengths.append(lengths[-1] - 1 if lengths[-1] <= 4 else max(lengths[-1] // 5, 4))
    edges = np.array([seq_len + 1, *lengths, 0])
    return dict(zip(lengths, (edges[:-2] - edges[2:]) / (2 * seq_len), strict=True))


def drawn_queries(
    sources: Sequence[Distribution], fmt: Format, lengths: dict[int, float], d: int, scale: float
) -> Iterator[Queries]:
    """Scenarios for each row length, for q, k and v with independent entries."""
    q, k, v = (operand_terms(source, fmt) for source in sources)
    z, chance = wide_scores((1, SCENARIOS, 1), stream=12)
    # Shuffled, as the ranks' own proposals also take turns.
    shuffle = np.random.default_rng(0).permutation(SCENARIOS)
    z, chance = z[0, shuffle], chance[shuffle]
    squared = _squared(q)
    length = np.sqrt(np.maximum(PartialSums(squared).at_score(d, z), 0)) * abs(scale)
    along = PartialSums(q).at_score(d, z * math.copysign(1, q.mean)) * scale
    centre = np.clip(along, -length * d**0.5, length * d**0.5) * k.mean
    # A score is as far from normal as a plain sum of this many entries of k.
    kurtosis = 1 + (squared.deviation / squared.mean) ** 2 if squared.mean else 1.0
    entries = max(round(d / kurtosis), 1)
    keys = PartialSums(k)
    # With q of either sign, either tail of k may give the largest scores.
    signs = np.where(sampling.even(SCENARIOS, 2)[:, None] < q.mass @ (q.value * scale < 0), -1, 1)

    def offset(scores: Array) -> Array:
        return signs * (keys.at_score(entries, signs * scores) - entries * k.mean) / entries**0.5

    k_power = k.mean**2 + k.deviation**2
    v_size = float(v.mass @ np.abs(v.value))
    most = max(len(ranked_scores(n, False)[1]) for n in lengths)
    leading, value_chance = wide_scores((_LEADING, SCENARIOS, _DRAWS), stream=13)
    others = sampling.noise(most, 2 * SCENARIOS * _DRAWS, 14)[:, : SCENARIOS * _DRAWS]
    draws = np.concatenate([leading, others.reshape(most, SCENARIOS, _DRAWS)])[:most]
    draws = fmt.round(np.clip(sources[2].at_score(draws.transpose(1, 0, 2)), -fmt.max, fmt.max))
    normal = operand_terms(Normal(0.0, 1.0), fp64)

    for n, share in lengths.items():
        scores, count, weight = ranked_scores(n, False)
        offsets = offset(scores) * length
        weight = weight * chance
        one, many = draws[:, : len(count)], count[:, None]
        weight *= share / weight.sum()
        values = many * v.mean + np.sqrt(many) * (one - v.mean)
        yield Queries(
            Rows(centre + offsets, n, count, weight, normal, length * k.deviation, centre),
            squares=length * length * k_power + 3 * offsets * offsets / d,
            head_dim=d,
            longest=max(lengths),
            values=values,
            sizes=np.abs(one) + (many - 1) * v_size,
            powers=values * values / many + (many - 1) * v.deviation**2,
            smaller=math.sqrt(min(squared.mean, k_power)),
            chance=value_chance / _DRAWS,
        )


def _squared(terms: Terms) -> Terms:
    ends, value = (terms.low**2, terms.high**2), terms.value**2
    mean = float(terms.mass @ value)
    deviation = math.sqrt(terms.mass @ (value - mean) ** 2)
    low, high = np.minimum(*ends), np.maximum(*ends)
    return replace(
        terms, low=low, high=high, value=value, mean=mean, deviation=deviation, normal=False
    )
