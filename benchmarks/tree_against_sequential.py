"""Four bf16 partial products added as a tree and in sequence, as in a TransformerEngine test.

`python -m benchmarks.tree_against_sequential --full` runs all 8192 x 16384 outputs.
"""

import argparse

import torch
from tqdm import tqdm

import tolmodel

NUMEL, PIECE = 8192 * 16384, 2**20
OLD_RTOL = 1e-2


def tree(parts):
    return (parts[0] + parts[1]) + (parts[2] + parts[3])


def sequence(parts):
    return ((parts[0] + parts[1]) + parts[2]) + parts[3]


def recommend(accumulator):
    """A tree in `accumulator` against a float32 sequence. K = 1024 gives a deviation of 32."""
    return tolmodel.recommend(
        "all_reduce",
        "bf16",
        world_size=4,
        inputs=tolmodel.normal(0, 32),
        numel=NUMEL,
        accum_dtype=accumulator,
        order="tree",
        reference={"order": "sequential", "accum_dtype": "fp32"},
    )


def draw(generator):
    return (32 * torch.randn(4, PIECE, generator=generator)).bfloat16()


def atol_needed(actual, expected, rtol):
    actual, expected = actual.double(), expected.double()
    return max(((actual - expected).abs() - rtol * expected.abs()).max().item(), 0.0)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--full", action="store_true", help="the whole size, not a sixteenth")
    pieces = NUMEL // PIECE // (1 if parser.parse_args().full else 16)
    for accumulator in (torch.float32, torch.bfloat16):
        tol, generator = recommend(accumulator), torch.Generator().manual_seed(0)
        differing, beside_old, beside_ours = 0, 0.0, 0.0
        for _ in tqdm(range(pieces), disable=None, leave=False):
            parts = draw(generator)
            actual = tree(parts.to(accumulator)).bfloat16()
            expected = sequence(parts.float()).bfloat16()
            differing += int((actual != expected).sum())
            beside_old = max(beside_old, atol_needed(actual, expected, OLD_RTOL))
            beside_ours = max(beside_ours, atol_needed(actual, expected, tol.rtol))
        print(
            f"The tree adds in {accumulator}: {differing:,} of {pieces * PIECE:,} differ.\n"
            f"  rtol={OLD_RTOL} needs atol={beside_old:.3g}\n"
            f"  {tol} {'holds' if beside_ours <= tol.atol else 'FAILS'}: "
            f"that rtol needs atol={beside_ours:.3g}"
        )


if __name__ == "__main__":
    main()
