"""Quantised formats against torchao's quantisers: are the pairs and the figures safe and tight?

Each cell asks for a loose flake rate, so that a simulation can measure it. "rate" is the measured
failure rate over the promised one, and "slack" our mean band over the narrowest that was as safe.
"""

import argparse
import itertools
import warnings

import numpy as np
import torch
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale

import tolmodel

# Each format's arguments, and the scale rules that its default must cover.
FORMATS = {
    "e4m3 tensor": ({"dtype": "e4m3", "scaling": "tensor"}, [None]),
    "e4m3 row": ({"dtype": "e4m3", "scaling": "row"}, [None]),
    "mxfp8": ({"dtype": "mxfp8"}, ["floor", "rceil"]),
    "mxfp4": ({"dtype": "mxfp4"}, ["floor", "rceil", "even"]),
    "nvfp4": ({"dtype": "nvfp4"}, [None]),
}
INPUTS = [
    tolmodel.normal(),
    tolmodel.normal(0, 1e-3),
    tolmodel.normal(3e3, 1e3),
    tolmodel.uniform(0, 1),
    tolmodel.lognormal(0, 1),
    tolmodel.lognormal(0, 2),
]


def read_back(name, x, rule=None):
    """A float32 matrix quantised along its rows and read back, by code that is not ours."""
    if name.startswith("mx"):
        element = torch.float8_e4m3fn if name == "mxfp8" else torch.float4_e2m1fn_x2
        return MXTensor.to_mx(x, element, 32, ScaleCalculationMode(rule)).dequantize(torch.float32)
    if name == "nvfp4":
        outer = per_tensor_amax_to_scale(x.abs().max())
        return NVFP4Tensor.to_nvfp4(x, per_tensor_scale=outer).dequantize(torch.float32)
    scale = (x.abs().amax(-1, keepdim=True) if name.endswith("row") else x.abs().max()) / 448
    return (x / scale).to(torch.float8_e4m3fn).float() * scale


def snr_db(actual, expected):
    noise = np.square(actual - expected).sum()
    return 10 * np.log10(np.square(expected).sum() / noise) if noise else np.inf


def trial(name, rule, source, sizes, rng):
    """`actual` and the unquantised `expected`: of a quantiser, or of a product over k."""
    *rows, k = sizes
    operands = [torch.from_numpy(source.sample((count, k), rng)).float() for count in rows]
    read = [read_back(name, x, rule) for x in operands]
    if len(rows) == 1:
        return read[0].double().numpy(), operands[0].double().numpy()
    actual, expected = (
        (read[0] @ read[1].T).bfloat16(),
        operands[0].double() @ operands[1].double().T,
    )
    return actual.double().numpy(), expected.numpy()


def ask(name, source, sizes, **more):
    op = {"op": "quantize", "n": sizes[1], "numel": sizes[0] * sizes[1]}
    if len(sizes) == 3:
        op = {"op": "matmul", "hardware": "cpu", **dict(zip("mnk", sizes, strict=True))}
    return tolmodel.recommend(
        **op, **FORMATS[name][0], inputs=source, reference="unquantized", **more
    )


def narrowest(error, size, rate):
    """The least mean band that all but this share of the elements keep."""
    tried = np.geomspace(2**-8, 1, 25)
    return min(max(np.quantile(error - r * size, 1 - rate), 0) + r * size.mean() for r in tried)


def pair_cell(name, source, sizes, trials, rate):
    """The worst rule's failure rate over the promised one, and the slack against that rule."""
    elements = np.prod(sizes[:2])
    tol = ask(name, source, sizes, flake_rate=rate * elements)
    rates, bands = [], []
    for rule in FORMATS[name][1]:
        rng = np.random.default_rng(0)
        actual, expected = np.stack(
            [trial(name, rule, source, sizes, rng) for _ in range(trials)], 1
        )
        error, size = np.abs(actual - expected).ravel(), np.abs(expected).ravel()
        rates.append(np.mean(error > tol.atol + tol.rtol * size) / rate)
        bands.append(narrowest(error, size, rate))
    return max(rates), (tol.atol + tol.rtol * size.mean()) / max(bands)


def figure_cell(name, source, sizes, trials, rate):
    """How often a run falls below min_snr_db, over the promised rate, and the room in dB."""
    tol, rng = ask(name, source, sizes, flake_rate=rate), np.random.default_rng(0)
    found = [
        [snr_db(*trial(name, rule, source, sizes, rng)) for _ in range(trials)]
        for rule in FORMATS[name][1]
    ]
    below = np.mean(np.less(found, tol.min_snr_db), axis=1).max()
    return below / rate, np.quantile(found, rate, axis=1).min() - tol.min_snr_db


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["pairs", "figures"])
    parser.add_argument("--formats", nargs="+", default=list(FORMATS), choices=list(FORMATS))
    options = parser.parse_args()
    warnings.simplefilter("ignore", tolmodel.ToleranceWarning)
    plans = {
        "pairs": (pair_cell, "slack", 60, 1e-4, [(32, 256), (96, 96, 128)]),
        "figures": (figure_cell, "dB of room", 200, 0.02, [(4, 64), (32, 1, 64), (32, 32, 128)]),
    }
    for part in options.parts:
        cell, measure, trials, rate, all_sizes = plans[part]
        print(f"{part}: rate / {measure}, for {', '.join(map(str, INPUTS))}")
        for sizes, name in itertools.product(all_sizes, options.formats):
            found = [cell(name, source, sizes, trials, rate) for source in INPUTS]
            print(
                f"{sizes!s:14} {name:12}", *(f"{a:5.2f} /{b:5.2f} " for a, b in found), flush=True
            )


if __name__ == "__main__":
    main()
