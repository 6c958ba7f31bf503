"""Quantised formats against torchao and gguf: are the pairs and the figures safe and tight?

Each cell asks for a loose flake rate, so that a simulation can measure it. "rate" is the measured
failure rate over the promised one, and "slack" our mean band over the narrowest that was as safe.
"""

import argparse
import itertools
import warnings

import gguf
import numpy as np
import torch
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale
from torchao.quantization import quant_primitives as affine

import tolmodel

GGUF = ["q8_0", "q4_0", "q4_1", "q5_0", "q5_1"]
# Each format's arguments, and the scale rules that its default must cover.
FORMATS = {
    "e4m3 tensor": ({"dtype": "e4m3", "scaling": "tensor"}, [None]),
    "e4m3 row": ({"dtype": "e4m3", "scaling": "row"}, [None]),
    "e4m3 128": ({"dtype": "e4m3", "scaling": 128}, [None]),
    "mxfp8": ({"dtype": "mxfp8"}, ["floor", "rceil"]),
    "mxfp4": ({"dtype": "mxfp4"}, ["floor", "rceil", "even"]),
    "nvfp4": ({"dtype": "nvfp4"}, [None]),
    "mxint8": ({"dtype": "mxint8"}, ["floor"]),
    **{
        f"{dtype} {scaling}": ({"dtype": dtype, "scaling": scaling}, ["amax", "full_range"])
        for dtype, scaling in [("int8", "tensor"), ("int8", "row"), ("int4", 32), ("int4", 128)]
    },
    **{name: ({"dtype": name}, [None]) for name in GGUF},
}
INPUTS = [
    tolmodel.normal(),
    tolmodel.normal(0, 1e-3),
    tolmodel.normal(3e3, 1e3),
    tolmodel.uniform(0, 1),
    tolmodel.lognormal(0, 1),
    tolmodel.lognormal(0, 2),
]


def block_of(x, scaling):
    rows, length = {"tensor": x.shape, "row": (1, x.shape[1])}.get(scaling) or (
        scaling if isinstance(scaling, tuple) else (1, scaling)
    )
    return min(rows, x.shape[0]), min(length, x.shape[1])


def integers(x, dtype, scaling, rule):
    """torchao's symmetric quantiser. Without the most negative code, its rule is amax."""
    top, block = {"int8": 127, "int4": 7}[dtype], block_of(x, scaling)
    ends = (-top - (rule == "full_range"), top)
    scale, zero = affine.choose_qparams_affine(
        x, affine.MappingType.SYMMETRIC, block, torch.int8, *ends
    )
    codes = affine.quantize_affine(x, block, scale, zero, torch.int8, *ends)
    return affine.dequantize_affine(codes, block, scale, zero, torch.int8, *ends)


def fp8(x, scaling):
    rows, length = block_of(x, scaling)
    tiles = x.reshape(-1, rows, x.shape[1] // length, length)
    scale = tiles.abs().amax((1, 3), keepdim=True) / 448
    return ((tiles / scale).to(torch.float8_e4m3fn).float() * scale).reshape(x.shape)


def read_back(name, x, rule=None):
    """A float32 matrix quantised along its rows and read back, by code that is not ours."""
    if name in GGUF:
        kind = gguf.GGMLQuantizationType[name.upper()]
        return torch.from_numpy(gguf.dequantize(gguf.quantize(x.numpy(), kind), kind))
    if name.startswith("int"):
        return integers(x, **FORMATS[name][0], rule=rule)
    if name == "mxint8":
        # As the specification has it; the tests hold this against gfloat, which is slow.
        blocks = x.reshape(-1, 32)
        step = 2 ** blocks.abs().amax(-1, keepdim=True).double().log2().floor().float() / 64
        return ((blocks / step).round().clamp(-128, 127) * step).reshape(x.shape)
    if name.startswith("mx"):
        element = torch.float8_e4m3fn if name == "mxfp8" else torch.float4_e2m1fn_x2
        return MXTensor.to_mx(x, element, 32, ScaleCalculationMode(rule)).dequantize(torch.float32)
    if name == "nvfp4":
        outer = per_tensor_amax_to_scale(x.abs().max())
        return NVFP4Tensor.to_nvfp4(x, per_tensor_scale=outer).dequantize(torch.float32)
    return fp8(x, FORMATS[name][0]["scaling"])


def nmse(actual, expected, axis=None):
    return np.square(actual - expected).sum(axis) / np.square(expected).sum(axis)


def mean_error(actual, expected, axis=None):
    return np.abs(actual - expected).sum(axis) / np.abs(expected).sum(axis)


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
    """For max_nmse and max_mean_error: the share of runs beyond it over the promised one, and the
    limit over the least that was as safe."""
    tol, rng = ask(name, source, sizes, flake_rate=rate), np.random.default_rng(0)
    runs = [
        (trial(name, rule, source, sizes, rng) for _ in range(trials)) for rule in FORMATS[name][1]
    ]
    found = np.array([[(nmse(*run), mean_error(*run)) for run in one] for one in runs])
    limits = np.array([tol.max_nmse, tol.max_mean_error])
    beyond = (found > limits).mean(axis=1).max(axis=0) / rate
    return np.stack([beyond, limits / np.quantile(found, 1 - rate, axis=1).max(axis=0)], 1).ravel()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["pairs", "figures"])
    parser.add_argument("--formats", nargs="+", default=list(FORMATS), choices=list(FORMATS))
    options = parser.parse_args()
    warnings.simplefilter("ignore", tolmodel.ToleranceWarning)
    plans = {
        "pairs": (pair_cell, "slack", 60, 1e-4, [(32, 256), (96, 96, 128)]),
        "figures": (figure_cell, "slack", 200, 0.02, [(4, 128), (16, 1, 256), (32, 32, 128)]),
    }
    for part in options.parts:
        cell, measure, trials, rate, all_sizes = plans[part]
        print(f"{part}: rate / {measure}, for {', '.join(map(str, INPUTS))}")
        for sizes, name in itertools.product(all_sizes, options.formats):
            found = [cell(name, source, sizes, trials, rate) for source in INPUTS]
            # The figures take two lines: the NMSE, and then the mean error.
            for line in np.reshape(found, (len(INPUTS), -1, 2)).swapaxes(0, 1):
                cells = (f"{a:5.2f} /{b:5.2f} " for a, b in line)
                print(f"{sizes!s:14} {name:12}", *cells, flush=True)


if __name__ == "__main__":
    main()
