"""recommend_for's CPU time and band, beside those of an earlier commit, which git supplies.

python -m benchmarks.function_speed [--commit a2e55d6] [--only NAME ...] [--repeats 3]

The language model needs transformers, and downloads itself.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import torch
import torch.nn.functional as F

MODEL, TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 64
HEADS, ROWS = (2, 8, 512, 64), (2048, 1024)
LARGE = {
    "mlp_gelu": (
        lambda x, up, down: F.gelu(x @ up.T) @ down.T,
        [(512, 1024), (2048, 1024), (1024, 2048)],
    ),
    "silu_and_mul": (lambda x, y: F.silu(x) * y, [ROWS, ROWS]),
    "softmax": (lambda x: x.softmax(-1), [ROWS]),
    "layer_norm": (lambda x, w: F.layer_norm(x, w.shape, w), [ROWS, (1024,)]),
    "flash_attention": (lambda *x: F.scaled_dot_product_attention(*x, is_causal=True), [HEADS] * 3),
}


def case(name, dtype):
    torch.manual_seed(0)
    if name in LARGE:
        return LARGE[name][0], [torch.randn(shape).to(dtype) for shape in LARGE[name][1]]
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype).eval()
    return lambda ids: model(ids, use_cache=False).logits, [torch.randint(1000, (1, TOKENS))]


def measure(names, repeats):
    """Prints the least time and the mean band of each case, for the tolmodel on the path."""
    import tolmodel

    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    tolmodel.recommend_for(torch.exp, torch.ones(1))  # Imports are not part of the cost.
    found = {}
    for name in names:
        for dtype in (torch.bfloat16, torch.float32):
            (fn, args), seconds = case(name, dtype), []
            for _ in range(repeats if name in LARGE else 1):
                start = time.process_time()
                tol = tolmodel.recommend_for(fn, *args)
                seconds.append(time.process_time() - start)
            band = tol.atol + tol.rtol * fn(*args).abs().double().mean().item()
            found[f"{name}, {str(dtype).removeprefix('torch.')}"] = min(seconds), band
    print(json.dumps(found))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--commit", default="a2e55d6")
    parser.add_argument("--only", nargs="+", default=[*LARGE, "SmolLM2"])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    options, root = parser.parse_args(), Path(__file__).parents[1]
    if options.child:
        return measure(options.only, options.repeats)

    def under(tree):
        command = [sys.executable, __file__, "--child", *sys.argv[1:]]
        output = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(tree)})
        return json.loads(output.splitlines()[-1])

    with tempfile.TemporaryDirectory() as old:
        archive = subprocess.check_output(["git", "archive", options.commit, "tolmodel"], cwd=root)
        subprocess.run(["tar", "-x", "-C", old], input=archive, check=True)
        before, now = under(old), under(root)
    print(f"| | {options.commit}, s | now, s | times faster | band, now over then |\n{'|---' * 5}|")
    for name, (then, wide) in before.items():
        seconds, band = now[name]
        print(f"| {name} | {then:.2f} | {seconds:.2f} | {then / seconds:.1f} | {band / wide:.2f} |")


if __name__ == "__main__":
    main()
