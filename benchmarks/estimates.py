"""The estimate's arithmetic against the solver's pair, on the calibration's described cells.

    python -m benchmarks.estimates [--default-rate] [--verbose]

A term agrees if it is within 2x, or if on both sides it is under a twentieth of the mean band.
"""

import argparse
import warnings

import numpy as np
from tqdm import tqdm

import tolmodel
from benchmarks import calibration

GROUPS = ("normal", "biased", "heavy", "products", "real-described", "units", "held-out")


def agreement(tol):
    """Whether atol and rtol are both within 2x; both agree; and the mean band is within 2x."""
    lines = {line.name: line.value for line in tol.estimate}
    magnitude = tol.analysis.distribution.mean_magnitude
    ours = np.array([tol.atol, tol.rtol * magnitude])
    estimated = np.array([lines["atol"], lines["rtol"] * magnitude])
    close = (estimated <= 2 * ours) & (ours <= 2 * estimated)
    minor = np.maximum(ours, estimated) < ours.sum() / 20
    return close.all(), (close | minor).all(), 1 / 2 <= estimated.sum() / ours.sum() <= 2


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--default-rate", action="store_true", help="and not the calibration's")
    parser.add_argument("--verbose", action="store_true", help="print the cells that disagree")
    options = parser.parse_args()
    warnings.simplefilter("ignore", tolmodel.ToleranceWarning)
    print(
        "| group | cells | both within 2x | both agree | mean band within 2x |\n" + "|---" * 5 + "|"
    )
    everything = []
    for name in GROUPS:
        rows = []
        for op, dtype, arguments, *_ in tqdm(
            list(calibration.GROUPS[name]()), disable=None, leave=False
        ):
            test = (
                {}
                if options.default_rate
                else {"numel": 1, "flake_rate": calibration.plan(arguments)[1]}
            )
            rows.append(agreement(tol := tolmodel.recommend(op, dtype, **arguments, **test)))
            if options.verbose and not rows[-1][1]:
                print(
                    tol, [f"{line.value:.3g}" for line in tol.estimate[-2:]], op, dtype, arguments
                )
        everything += rows
        print(f"| {name} | {len(rows)} |", *(f"{x:.0%} |" for x in np.mean(rows, 0)))
    print(f"| all | {len(everything)} |", *(f"{x:.0%} |" for x in np.mean(everything, 0)))


if __name__ == "__main__":
    main()
