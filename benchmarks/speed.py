"""tolmodel's speed and memory, as ratios within one run: `python -m benchmarks.speed`.

Times are CPU seconds on one thread. Each memory figure comes from a fresh process (Linux).
"""

import multiprocessing
import re
import statistics
import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import tolmodel

CALLS = {
    "sr_mean": ("n", 100_000, {"inputs": tolmodel.uniform(0, 100), "numel": 32}),
    "sum": ("n", 4096, {}),
    "matmul": ("k", 4096, {}),
}
TENSORS = {
    "sum": [(4096, 4096)],
    "cumsum": [(4096, 1024)],
    "matmul": [(2048, 2048), (2048, 2048)],
}
TRIALS, TIMED_TRIALS = 1000, 20


def seconds(call, repeats=1):
    start = time.process_time()
    for _ in range(repeats):
        call()
    return (time.process_time() - start) / repeats


def recommend(op, size):
    name, _, description = CALLS[op]
    return tolmodel.recommend(op, "bf16", **{name: size}, **description)


def uncached(op, size):
    """The median over five sizes that no call has used, after one that loads the modules."""
    return statistics.median([seconds(partial(recommend, op, size + i)) for i in range(6)][1:])


def monte_carlo():
    """1000 trials of torchao's test: the mean of 100,000 stochastic roundings of 32 values."""
    import torch

    def trial():
        # One value at a time stays in the cache, which is the fastest way.
        for x in 100 * torch.rand(32):
            bits = torch.randint(0, 2**16, (100_000,), dtype=torch.int32)
            bits += x.view(torch.int32)
            bits &= -(2**16)
            torch.allclose(bits.view(torch.float32).mean(), x, atol=3e-5, rtol=3e-5)

    torch.set_num_threads(1)
    trial()
    return TRIALS * seconds(trial, TIMED_TRIALS)


def mebibytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def cost(call):
    """CPU seconds, and the most resident memory in MiB beyond what was in use before."""
    Path("/proc/self/clear_refs").write_text("5")  # Resets this process's peak.
    before = mebibytes("VmRSS")
    return seconds(call), mebibytes("VmHWM") - before


def own_tensors(op):
    import torch

    torch.set_num_threads(1)
    tensors = tuple(torch.randn(shape, dtype=torch.bfloat16) for shape in TENSORS[op])
    tolmodel.recommend(op, inputs=tuple(x[:8, :8] for x in tensors))
    ours = cost(lambda: tolmodel.recommend(op, inputs=tensors))
    axis = () if op == "matmul" else (-1,)
    reference = seconds(lambda: getattr(torch, op)(*(x.double() for x in tensors), *axis))
    return *ours, reference, sum(x.nbytes for x in tensors) / 2**20


def verification(op):
    import torch

    torch.set_num_threads(1)
    name, size, description = CALLS[op]
    tol = tolmodel.recommend(op, "bf16", **{name: size}, **description | {"numel": 10**9})
    return *cost(lambda: tolmodel.verify(tol, devices="cpu")), mebibytes("VmHWM")


def in_fresh_process(function, argument):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, argument).result()


def report(label, figure, target, met):
    print(f"  {label:8} {figure:66} {target}: {'met' if met else 'MISSED'}")


def main():
    warnings.simplefilter("ignore", tolmodel.ToleranceWarning)
    usual = {op: uncached(op, size) for op, (_, size, _) in CALLS.items()}
    print("An uncached recommend at size 1e9, over one at 1e3")
    for op in CALLS:
        small, large = uncached(op, 10**3), uncached(op, 10**9)
        figure = f"{1e3 * large:.1f} ms / {1e3 * small:.1f} ms = {large / small:.2f}"
        report(op, figure, "under 4", large < 4 * small)

    print("An uncached recommend, over a repeat")
    for op, (_, size, _) in CALLS.items():
        repeat = seconds(partial(recommend, op, size), 100)
        print(
            f"  {op:8} {1e3 * usual[op]:.1f} ms / {1e3 * repeat:.2f} ms = {usual[op] / repeat:.0f}"
        )
    print(f"torch imported so far: {'YES' if 'torch' in sys.modules else 'no'}")

    simulated = monte_carlo()
    print(f"{TRIALS} Monte Carlo trials (scaled from {TIMED_TRIALS}), over an uncached recommend")
    for op, ours in usual.items():
        figure = f"{simulated:.1f} s / {1e3 * ours:.1f} ms = {simulated / ours:.0f}"
        report(op, figure, "at least 300", simulated >= 300 * ours)

    print("recommend on the test's own tensors, over five float64 references plus a second")
    for op in TENSORS:
        ours, extra, reference, size = in_fresh_process(own_tensors, op)
        ratio = ours / (5 * reference + 1)
        figure = f"{ours:.2f} s / (5 x {reference:.2f} s + 1 s) = {ratio:.2f}"
        report(op, f"{figure}; {extra:.0f} MiB beside {size:.0f} MiB", "at most 1", ratio <= 1)

    print("verify's peak memory at numel=1e9")
    for op in CALLS:
        spent, extra, peak = in_fresh_process(verification, op)
        figure = f"{peak:.0f} MiB with torch loaded, {extra:.0f} MiB of it extra; {spent:.1f} s"
        report(op, figure, "under 1024 MiB", peak < 1024)


if __name__ == "__main__":
    main()
