"""The default flake rate, 1e-12 for one element, measured on torch's own bf16 additions.

    python -m benchmarks.far_tail [--draws 1e7] [--held-out]

Plain runs cannot reach that rate. These draw the normal terms several times as wide along the few
directions that make the partial sums large, and weight each failure back (importance sampling).
"""

import argparse
from itertools import product

import numpy as np
import torch

import tolmodel

_WIDER, _DIRECTIONS, _PIECE = 3.5, 4, 2**18


def add(terms, order):
    """The sum, and each partial sum on the way."""
    parts, seen = list(terms), []
    while len(parts) > 1:
        pairs = len(parts) // 2 if order == "tree" else 1
        sums = [parts[2 * i] + parts[2 * i + 1] for i in range(pairs)]
        parts, seen = sums + parts[2 * pairs :], seen + sums
    return parts[0], seen


def rate(tol, n, std, order, other, draws):
    """The chance that one element fails, and its standard error."""
    partial = [row for one in (order, other or order) for row in add(np.eye(n), one)[1]]
    directions = torch.from_numpy(
        np.linalg.svd(partial, full_matrices=False)[2][:_DIRECTIONS]
    ).float()
    generator, weights = torch.Generator().manual_seed(0), []
    for _ in range(pieces := max(int(draws // _PIECE), 1)):
        z = torch.randn(n, _PIECE, generator=generator)
        along = directions @ z
        terms = ((z + (_WIDER - 1) * directions.T @ along) * std).bfloat16()
        expected = add(terms, other)[0].double() if other else terms.double().sum(0)
        fails = (
            add(terms, order)[0].double() - expected
        ).abs() > tol.atol + tol.rtol * expected.abs()
        distance = along[:, fails].double().square().sum(0)
        weights.append(_WIDER ** len(directions) * torch.exp((1 - _WIDER**2) / 2 * distance))
    weight = torch.cat(weights) / (pieces * _PIECE)
    return float(weight.sum()), float(weight.norm())


def recommend(n, std, order, other, **test):
    reference = {"order": other} if other else "exact"
    kernel = {"accum_dtype": "bf16", "order": order, "reference": reference}
    return tolmodel.recommend("sum", "bf16", n=n, inputs=tolmodel.normal(0, std), **kernel, **test)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draws", type=float, default=1e7, help="sums in each cell")
    parser.add_argument("--held-out", action="store_true", help="cells that nothing was fitted to")
    options = parser.parse_args()
    draws, shares = options.draws, []
    grid = (
        ((7, 9, 12), (1.1, 1.55))
        if options.held_out
        else ((3, 4, 5, 6, 8, 16), (1, 1.2, 1.41, 1.7))
    )
    sides = (("sequential", None), ("tree", None), ("tree", "sequential"))
    for n, std, (order, other) in product(*grid, sides):
        tol = recommend(n, std, order, other)
        found, error = np.divide(rate(tol, n, std, order, other, draws), tol.problem.element_rate)
        shares.append(found)
        cell = f"n={n} std={std} {order} against {other or 'exact'}"
        print(f"{found:6.2f} +- {error:.2f}  {cell}, {tol}", flush=True)
    figures = f"median {np.median(shares):.2g}, worst {max(shares):.2g}"
    print(f"{len(shares)} cells; rate over the promised one: {figures}")


if __name__ == "__main__":
    main()
