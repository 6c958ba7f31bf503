"""How often `diagnose` names a planted cause: python -m benchmarks.diagnosis [RUNS]."""

import sys
from collections import Counter

import torch

import tolmodel

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def wide(a, b):
    """A correct product in float32, added in another order than torch's."""
    half = a.shape[1] // 2
    return a[:, half:].float() @ b[half:].float() + a[:, :half].float() @ b[:half].float()


def cut(x, bits, nearest=False):
    """float32 values with their lowest bits removed."""
    return ((x.view(torch.int32) + (nearest << (bits - 1))) & -(1 << bits)).view(FP32)


def truncation(a, b):
    return cut(wide(a, b), 16 if a.dtype == BF16 else 13).to(a.dtype)


def extra_rounding(a, b):
    """One half of the sum goes through memory in the output format."""
    half = a.shape[1] // 2
    first = wide(a[:, :half], b[:half]).to(a.dtype)
    return (first.float() + wide(a[:, half:], b[half:])).to(a.dtype)


def narrow_accumulator(a, b):
    total = torch.zeros(len(a), b.shape[1], dtype=BF16 if a.dtype == FP32 else a.dtype)
    block = max(a.shape[1] // 128, 1)
    for left, right in zip(a.float().split(block, 1), b.float().split(block), strict=True):
        total = (total + left @ right).to(total.dtype)
    return total.to(a.dtype)


def tf32(a, b):
    nearest = bool(torch.randint(2, ()))
    return wide(cut(a, 13, nearest), cut(b, 13, nearest))


def damaged(height, width):
    """A kernel that skips the last sixteenth of the terms in one part of the output."""

    def kernel(a, b):
        out, k = wide(a, b), a.shape[1] * 15 // 16
        sizes = zip((height or len(a), width or b.shape[1]), out.shape, strict=True)
        starts = [(size, size * int(torch.randint(full // size, ()))) for size, full in sizes]
        rows, columns = (slice(start, start + size) for size, start in starts)
        out[rows, columns] = wide(a[rows, :k], b[:k, columns])
        return out.to(a.dtype)

    return kernel


def correct(a, b):
    return wide(a, b).to(a.dtype)


# Each planted cause: its kernel, and the formats in which it applies.
ALL, NARROW = (BF16, FP16, FP32), (BF16, FP16)
PLANTED = {
    "noise": (correct, ALL),
    "truncation": (truncation, NARROW),
    "gain": (lambda a, b: (wide(a, b) * 1.001).to(a.dtype), ALL),
    "extra_rounding": (extra_rounding, NARROW),
    "dropped_term": (lambda a, b: correct(a[:, 1:], b[1:]), ALL),
    "narrow_accumulator": (narrow_accumulator, ALL),
    "tf32": (tf32, (FP32,)),
    "bad_row": (damaged(1, None), ALL),
    "bad_column": (damaged(None, 1), ALL),
    "bad_tile": (damaged(16, 16), ALL),
    "tolerance_under_one_ulp": (correct, NARROW),
}


def run(cause, seed):
    """What `diagnose` names first, in one run of a size, format and input chosen by the seed."""
    kernel, formats = PLANTED[cause]
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        dtype, k = formats[seed % len(formats)], (64, 200, 512, 1024, 4096)[seed % 5]
        if cause == "tolerance_under_one_ulp":
            # Short sums mostly agree to the bit, and then nothing fails.
            k = max(k, 1024)
        draw = torch.rand if seed % 7 == 6 else torch.randn
        a, b = draw(192, k).to(dtype), draw(k, 256).to(dtype)
        actual, expected = kernel(a, b), (a.float() @ b.float()).to(dtype)
    inputs = tolmodel.uniform() if draw is torch.rand else tolmodel.normal()
    tol = tolmodel.recommend("matmul", dtype, m=192, n=256, k=k, inputs=inputs)
    if cause == "tolerance_under_one_ulp":
        tol = (tol.atol, tol.rtol / 4)
    found = tolmodel.diagnose(actual, expected, tol)
    return found.findings[0].cause if found.findings else found.verdict


def main(runs=70):
    print("| planted | named first | named instead |\n|---|---|---|")
    right = 0
    for cause in PLANTED:
        named = Counter(run(cause, seed) for seed in range(runs))
        right += (hits := named.pop(cause, 0))
        others = ", ".join(f"{name} {count}" for name, count in named.most_common())
        print(f"| {cause} | {hits} of {runs} | {others} |", flush=True)
    print(f"\nAll: {right / runs / len(PLANTED):.1%}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
