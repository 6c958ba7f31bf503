"""The calibration's cells that run torch, numpy and JAX in place of the emulator."""

from itertools import product

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import torch
import torch.nn.functional as F
from scipy import special

from tolmodel import normal, uniform

NUMPY = {"bf16": ml_dtypes.bfloat16, "fp16": np.float16, "fp32": np.float32}
INPUTS = (normal(), normal(0, 3e-3), uniform(0, 1))
_SIDE, _PIECE = 128, 2**21


def in_torch(kernel):
    def run(*arrays):
        dtype = getattr(torch, arrays[0].dtype.name)
        return kernel(*(torch.from_numpy(x.astype(float)).to(dtype) for x in arrays)).double()

    return run


def in_jax(kernel):
    return lambda *arrays: kernel(*map(jnp.asarray, arrays))


def index_add(x):
    index = torch.arange(len(x)).repeat_interleave(x.shape[1])
    return x.new_zeros(len(x)).index_add_(0, index, x.flatten())


@jax.jit
def at_add(x):
    return jnp.zeros(len(x), x.dtype).at[jnp.arange(len(x)).repeat(x.shape[1])].add(x.ravel())


def conv(x, weight):
    """Each row is one 2 x 2 window."""
    return F.conv2d(*(rows.view(len(rows), -1, 2, 2) for rows in (x, weight))).flatten(1)


# From rows of terms, or of factors, in float64.
EXACT = {
    **dict.fromkeys(("sum", "index_add", "scatter_add"), lambda x: x.sum(1)),
    **dict.fromkeys(("matmul", "conv"), lambda a, b: a @ b.T),
    "mean": lambda x: x.mean(1),
    "softmax": lambda x: special.softmax(x, 1),
    "log_softmax": lambda x: special.log_softmax(x, 1),
    "logsumexp": lambda x: special.logsumexp(x, 1),
    "cumsum": lambda x: x.cumsum(1),
    "dot": lambda a, b: (a * b).sum(1),
}
# These add in sequence, in the inputs' format.
DESCRIBED = (
    ("sum", lambda x: x.T.copy().sum(0)),
    ("cumsum", lambda x: x.cumsum(1)),
    ("index_add", in_torch(index_add)),
    ("scatter_add", in_jax(at_add)),
)
UNDESCRIBED = (
    ("sum", in_torch(lambda x: x.sum(1))),
    ("sum", in_torch(lambda x: x.T.contiguous().sum(0))),
    ("sum", in_jax(lambda x: x.sum(1))),
    ("mean", in_torch(lambda x: x.mean(1))),
    ("cumsum", in_torch(lambda x: x.cumsum(1))),
    ("index_add", in_torch(index_add)),
    ("dot", in_torch(lambda a, b: (a[:, None] @ b[..., None]).flatten())),
    ("matmul", in_torch(F.linear)),
    ("matmul", in_jax(lambda a, b: a @ b.T)),
    ("matmul", lambda a, b: (a.astype("f4") @ b.astype("f4").T).astype(a.dtype)),
    ("conv", in_torch(conv)),
)


LIBRARIES = {
    "jax": (
        ("sum", in_jax(lambda x: x.sum(1))),
        ("mean", in_jax(lambda x: x.mean(1))),
        ("cumsum", in_jax(lambda x: x.cumsum(1))),
        ("scatter_add", in_jax(at_add)),
        ("matmul", in_jax(lambda a, b: a @ b.T)),
        ("softmax", in_jax(jax.nn.softmax)),
        ("log_softmax", in_jax(jax.nn.log_softmax)),
        ("logsumexp", in_jax(lambda x: jax.nn.logsumexp(x, 1))),
    ),
    "numpy": (
        ("sum", lambda x: x.T.copy().sum(0)),
        ("mean", lambda x: x.T.copy().mean(0)),
        ("cumsum", lambda x: x.cumsum(1)),
        ("matmul", lambda a, b: np.dot(a, b.T)),
        ("softmax", lambda x: (e := np.exp(x - x.max(1, keepdims=True))) / e.sum(1, keepdims=True)),
    ),
}


def library_cells(library):
    """The library's own ops on a CPU, with nothing else said of the kernel."""
    for (op, kernel), dtype, n, inputs in product(
        LIBRARIES[library], NUMPY, (12, 400), INPUTS[::2]
    ):
        test = {"k" if op == "matmul" else "n": n, "inputs": inputs, "reference": "exact"}
        yield (
            op,
            dtype,
            {**test, "library": library, "hardware": "cpu"},
            _runner(op, kernel, NUMPY[dtype], n),
        )


def cells(described):
    kernels = DESCRIBED if described else UNDESCRIBED
    for (op, kernel), dtype, n, inputs in product(kernels, NUMPY, (12, 400), INPUTS):
        sizes = {"matmul": {"k": n}, "conv": {"in_channels": n // 4, "kernel_size": 2}}
        arguments = sizes.get(op, {"n": n}) | {"inputs": inputs, "reference": "exact"}
        if described:
            arguments |= {"accum_dtype": dtype, "order": "sequential"}
        yield op, dtype, arguments, _runner(op, kernel, NUMPY[dtype], n)


def _runner(op, kernel, dtype, n):
    def run(problem, elements):
        """(expected, |actual - expected|). Results that share inputs are thinned to one a row."""
        rng, crossed = np.random.default_rng(0), op in ("matmul", "conv")
        rows, found = _SIDE if crossed else min(_PIECE // n, elements), []
        for _ in range(0, elements, rows):
            arrays = [x.sample((rows, n), rng).astype(dtype) for x in problem.inputs]
            expected = EXACT[op](*(x.astype(float) for x in arrays))
            both = np.stack([expected, np.abs(np.asarray(kernel(*arrays), float) - expected)])
            if both.ndim > 2:
                both = both[:, np.arange(rows), np.resize(rng.permutation(both.shape[2]), rows)]
            found.append(both)
        return np.hstack(found)[:, :elements]

    return run
