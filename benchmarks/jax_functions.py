"""JAX functions, forward and backward: false alarms, planted faults, and solvers by condition.

python -m benchmarks.jax_functions [--dtypes bfloat16 float32] [--only NAME ...] [--solvers]
"""

import argparse
import statistics
import warnings
from collections import defaultdict
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jax import lax, nn
from jax.scipy import linalg, special

import tolmodel

# Each function has one planted fault, under `bug=True`, and the shapes of its arguments.
CASES = {}
OTHER_DRAWS = 3


def case(*shapes):
    return lambda fn: CASES.setdefault(fn.__name__, (fn, shapes))[0]


def short(x, bug):
    """The fault of a loop that stops one early."""
    return x.at[..., -1].set(0) if bug else x


@case((32, 64), (64, 96), (96,), (96, 32))
def mlp(x, w1, b, w2, bug=False):
    return short(nn.gelu(x @ w1 / 8 + b), bug) @ w2


@case((32, 64), (64, 64), (64, 64))
def swiglu(x, gate, up, bug=False):
    return (nn.gelu if bug else nn.silu)(x @ gate / 8) * (x @ up)


@case((2, 32, 2, 16), (2, 32, 2, 16), (2, 32, 2, 16))
def attention(q, k, v, bug=False):
    return nn.dot_product_attention(q, k, v, is_causal=True, scale=15**-0.5 if bug else None)


@case((64, 32), (32,), (32,))
def layer_norm(x, scale, shift, bug=False):
    variance = x.var(-1, keepdims=True, ddof=int(bug))
    return (x - x.mean(-1, keepdims=True)) * lax.rsqrt(variance + 1e-5) * scale + shift


@case((32, 64), (64,))
def rms_norm(x, scale, bug=False):
    wide = x.astype("float32")
    return (wide * lax.rsqrt(short(wide**2, bug).mean(-1, keepdims=True))).astype(x.dtype) * scale


@case((32, 100))
def softmax(x, bug=False):
    return nn.softmax(2 * x, where=jnp.arange(100) < 100 - bug)


@case((64, 50))
def cross_entropy(x, bug=False):
    labels = (np.arange(64) * 7 % 50)[:, None]
    return special.logsumexp(short(x, bug), -1) - jnp.take_along_axis(x, labels, -1)[:, 0]


@case((2, 12, 12, 8), (3, 3, 8, 8))
def conv_and_pool(x, w, bug=False):
    layout = "NHWC", "HWIO", "NHWC"
    y = lax.conv_general_dilated(short(x, bug), w / 8, (1, 1), "SAME", dimension_numbers=layout)
    return lax.reduce_window(jnp.tanh(y), 0.0, lax.add, (1, 2, 2, 1), (1, 2, 2, 1), "VALID") / 4


@case((4, 16, 16))
def max_pool(x, bug=False):
    return nn.softplus(
        lax.reduce_window(short(x, bug), -np.inf, lax.max, (1, 3, 3), (1, 2, 2), "SAME")
    )


@case((6, 16, 32), (32, 32))
def recurrent(xs, w, bug=False):
    def step(state, x):
        new = jnp.tanh(short(state, bug) @ w / 8 + x)
        return new, new

    return lax.scan(step, jnp.zeros_like(xs[0]), xs)[1]


@case((128, 8), (128, 8))
def linear_recurrence(gates, x, bug=False):
    def combine(a, b):
        return a[0] * b[0], a[1] * b[0] + b[1]

    return lax.associative_scan(combine, (short(nn.sigmoid(gates), bug), x), axis=1)[1]


@case((16, 200))
def running_sum(x, bug=False):
    return jnp.cumsum(short(jnp.sin(x), bug), -1)


@case((40, 32), (128, 32))
def embed_and_segment(table, weights, bug=False):
    rows = table[np.arange(128) * 11 % 40] * weights
    return jax.ops.segment_sum(rows, np.arange(128) % 16 + 16 * bug * (np.arange(128) == 127), 16)


@case((16, 4, 32))
def rotary(x, bug=False):
    angles = (jnp.arange(16)[:, None, None] + bug) * 1e4 ** (-jnp.arange(16) / 16)
    (a, b), cos, sin = jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)


@case((32, 32), (32,))
def per_example_gradients(x, w, bug=False):
    def loss(w, row):
        return jnp.log1p(jnp.square(short(row, bug) @ w / 6))

    return jax.vmap(jax.grad(loss), (None, 0))(w, x)


@case((32, 32), (32, 32))
def custom_derivative(x, w, bug=False):
    @jax.custom_vjp
    def soft_sign(x):
        return x / (1 + jnp.abs(x))

    soft_sign.defvjp(lambda x: (soft_sign(x), x), lambda x, g: (g / (1 + abs(x)) ** (2 - bug),))
    return jax.checkpoint(lambda x: soft_sign(x) @ w)(x)


@case((16, 64))
def branches_and_loops(x, bug=False):
    root = lax.while_loop(
        lambda state: state[0] < 4 - 2 * bug,
        lambda state: (state[0] + 1, (state[1] + lax.stop_gradient(1 + x * x) / state[1]) / 2),
        (0, jnp.ones_like(x)),
    )[1]
    return lax.cond(x[0, 0] > 0, lax.erf, jnp.tanh, x) * root


@case((32, 64))
def dropout(x, bug=False):
    kept = jax.random.bernoulli(jax.random.key(0), 0.9, x.shape)
    return jnp.where(kept, nn.elu(x) / (1.0 if bug else 0.9), 0)


@case((16, 64), (64,))
def fft_convolution(x, taps, bug=False):
    spectra = [jnp.fft.rfft(z.astype("float32"), 128) for z in (x, short(taps, bug))]
    return jnp.fft.irfft(spectra[0] * spectra[1])[:, 64:].astype(x.dtype)


@case((32, 32))
def gamma_density(x, bug=False):
    shape = 1 + nn.softplus(x)
    return (
        (shape - (not bug)) * 0.5 - special.gammaln(shape) + special.log_ndtr(x.astype("float32"))
    )


@case((32, 32))
def sorted_weights(x, bug=False):
    return nn.softmax(lax.top_k(short(x, bug), 8)[0]) * jnp.sort(x, -1)[:, :8]


def draw(shapes, dtype, seed):
    rng = np.random.default_rng(seed)
    return [jnp.asarray(rng.standard_normal(shape).astype(dtype)) for shape in shapes]


def faults(fn):
    """The function's own fault, and three that any may have."""

    def backward_gain(x, *rest):
        scaled = jax.custom_vjp(lambda x: x)
        scaled.defvjp(lambda x: (x, None), lambda _, grad: (grad * 1.02,))
        return fn(scaled(x), *rest)

    return {
        "its own fault": partial(fn, bug=True),
        "a gain of 2%": lambda *args: fn(*args) * 1.02,
        "a gain of 2% in one gradient": backward_gain,
        "the last row is not written": lambda *args: fn(*args).at[-1].set(0),
    }


def fails(kernel, fn, args):
    try:
        tolmodel.check(kernel, fn, *args, gradients=True)
    except AssertionError as error:
        return str(error)
    return ""


def used(actual, expected, tol):
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    error = np.abs(actual - expected)
    return float((error / np.where(error, tol.atol + tol.rtol * np.abs(expected), 1)).max())


def measure(name, dtype, tally):
    fn, shapes = CASES[name]
    jitted, args = jax.jit(fn), draw(shapes, dtype, 0)
    result = jax.eval_shape(fn, *args).dtype

    def wide(*args):
        return fn(*(x.astype("float32") for x in args)).astype(result)

    def count(row, happened, unwanted, detail):
        tally[row, dtype].append(bool(happened))
        if bool(happened) == unwanted:
            print(f"{name}, {dtype}: {row}: {detail}", flush=True)

    # A band is widened to cover the reference's own run, so each is checked against the other.
    correct = [("jit", jitted, fn, args), ("op by op", fn, jitted, draw(shapes, dtype, 1))]
    correct += [("float32 inside", jax.jit(wide), fn, args)] * (dtype != "float32")
    for label, *call in correct:
        count(f"check's false alarms, {label}", text := fails(*call), True, text)
    for label, kernel in faults(fn).items():
        count(f"check catches: {label}", fails(kernel, fn, args), False, "missed")

    found = tolmodel.recommend_for(fn, *args, gradients=True, hardware="cpu")
    tols = [found.outputs, *found.gradients]
    for tol in tols:
        widened = any("Eager" in step.title for step in tol.steps)
        count("pairs widened to cover the eager run", widened, True, tol.problem.stated["op"])
    for seed in range(2, 2 + OTHER_DRAWS):
        runs = (jax.vjp(f, *draw(shapes, dtype, seed)) for f in (jitted, fn))
        both = [[y, *backward(found.grad_outputs)] for y, backward in runs]
        for tol, *results in zip(tols, *both, strict=True):
            share = used(*results, tol)
            count("pairs' false alarms on other draws", share > 1, True, f"{share:.2f}")


def cholesky_solve(library, a, b):
    return library.cho_solve(library.cho_factor(a), b)


# Each with its float64 result from scipy, and whether its matrix must be positive definite.
SOLVERS = {
    "solve": (jnp.linalg.solve, scipy.linalg.solve, False),
    "inv": (lambda a, b: jnp.linalg.inv(a), lambda a, b: scipy.linalg.inv(a), False),
    "lstsq": (lambda a, b: jnp.linalg.lstsq(a, b)[0], lambda a, b: scipy.linalg.solve(a, b), False),
    "slogdet": (lambda a, b: jnp.linalg.slogdet(a)[1], lambda a, b: np.linalg.slogdet(a)[1], False),
    "svdvals": (lambda a, b: jnp.linalg.svdvals(a), lambda a, b: scipy.linalg.svdvals(a), False),
    "cholesky": (lambda a, b: jnp.linalg.cholesky(a), lambda a, b: np.linalg.cholesky(a), True),
    "cho_solve": (partial(cholesky_solve, linalg), partial(cholesky_solve, scipy.linalg), True),
    "eigvalsh": (lambda a, b: jnp.linalg.eigvalsh(a), lambda a, b: np.linalg.eigvalsh(a), True),
}
CONDITIONS = (1e1, 1e2, 1e3, 1e4, 1e5)


def solvers(size=24):
    print(f"| allowed / largest error | {' | '.join(f'{x:g}' for x in CONDITIONS)} |")
    print("|---" * (len(CONDITIONS) + 1) + "|")
    rng, every, widened = np.random.default_rng(0), [], 0
    for name, (fn, exact, definite) in SOLVERS.items():
        jitted, row = jax.jit(fn), []
        for condition in CONDITIONS:
            u, v = np.linalg.qr(rng.standard_normal((2, size, size)))[0]
            a = u * np.geomspace(1, 1 / condition, size) @ (u if definite else v).T
            a = (a + a.T) / 2 if definite else a
            args = a.astype(np.float32), rng.standard_normal((size, 4), np.float32)
            arrays = list(map(jnp.asarray, args))
            tol = tolmodel.recommend_for(fn, *arrays, reference="exact", hardware="cpu")
            widened += any("Eager" in step.title for step in tol.steps)
            true = exact(*(x.astype(np.float64) for x in args))
            row.append(1 / max(used(f(*arrays), true, tol) for f in (fn, jitted)))
        print(f"| {name} | {' | '.join(f'{x:.1f}' for x in row)} |", flush=True)
        every += row
    print(
        f"\nMedian {statistics.median(every):.1f}. Of {len(every)} pairs, "
        f"{sum(x < 1 for x in every)} failed and {widened} had to be widened to cover JAX's run."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtypes", nargs="+", default=["bfloat16", "float32"])
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--solvers", action="store_true")
    options = parser.parse_args()
    warnings.simplefilter("ignore", tolmodel.ToleranceWarning)
    if options.solvers:
        return solvers()
    tally = defaultdict(list)
    for name in options.only:
        for dtype in options.dtypes:
            measure(name, dtype, tally)
    print(f"| | {' | '.join(options.dtypes)} |\n{'|---' * (len(options.dtypes) + 1)}|")
    for row in dict.fromkeys(row for row, _ in list(tally)):
        cells = [tally[row, dtype] for dtype in options.dtypes]
        print(f"| {row} | {' | '.join(f'{sum(x)} of {len(x)}' if x else '' for x in cells)} |")


if __name__ == "__main__":
    main()
