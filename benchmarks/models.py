"""locate on four trained models: false alarms, faults placed, and cost, beside fixed thresholds.

python -m benchmarks.models [--models gpt2 ...] [--dtypes bfloat16 ...] [--parts faults ...]

It needs transformers, onnx and onnxruntime, and downloads the models. Each comparison of locate
holds one module's own error, so one candidate carries a fault in each of several blocks. A fault
is placed if the first suspect since the fault before it is its very module. The peers compare
piled-up outputs, so they get each fault alone, and any module inside the right one counts.
"""

import argparse
import copy
import os
import sys
import tempfile
import time
from collections import Counter, defaultdict
from itertools import product
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import transformers

import tolmodel
from benchmarks import models_cases as cases

DTYPES = ("bfloat16", "float16", "float32")
PARTS = ("fused", "batching", "cached", "wide", "compile", "parallel", "onnx", "faults", "cost")
RANKS = 2


def peer_scores(candidate, ours, inputs):
    """For each output that the two have alike: its module, allclose at 1e-5, cosine, and error."""
    if isinstance(candidate, torch.nn.Module):
        candidate = tolmodel.record(candidate, kwargs=inputs)
    scores = []
    for key, x in candidate.items():
        x, y = torch.as_tensor(x), ours.get(key.removeprefix("inner."))
        if ":" not in key and y is not None and x.shape == y.shape:
            x, y = x.double().flatten(), y.double().flatten()
            if not x.sum().isfinite():
                x, y = x[x.isfinite()], y[x.isfinite()]
            cosine, error = x @ y / (x.norm() * y.norm()), (x - y).norm() / y.norm()
            close = bool(((x - y).abs_() <= y.abs().add_(1).mul_(1e-5)).all())
            scores.append((key.partition("#")[0], close, float(cosine), float(error)))
    return scores


def correct(label, candidate, model, inputs):
    found = tolmodel.locate(candidate, model, kwargs=inputs)
    worst = max(found.modules, key=lambda x: x.used)
    print(
        f"{label:36} {found.verdict:8} {len(found.modules):3} calls, at most "
        f"{max(x.ratio for x in found.modules):.2f} x expected and {worst.used:.2f} used "
        f"({worst.name})",
        flush=True,
    )
    if found.verdict != "noise":
        print(found.explain())
    return found, peer_scores(candidate, tolmodel.record(model, kwargs=inputs), inputs)


def variant(part, name, model, batch, compiled):
    """A correct candidate, and its inputs."""
    subject, one = cases.SUBJECTS[name], cases.first_of(batch)
    return {
        "fused": lambda: (cases.twin(model), one),
        "batching": lambda: (cases.OneByOne(cases.twin(model)), batch),
        "cached": lambda: (cases.Cached(cases.twin(model)), one),
        "wide": lambda: (cases.wide_inside(model, subject), one),
        "compile": lambda: (cases.compiled(model, subject, compiled or None), one),
        "onnx": lambda: (cases.through_onnx(model, one), one),
    }[part]()


def on_rank(rank, store, folder, cells):
    """Rank 0 locates. The others only have to run the candidate as often."""
    from torch.distributed.device_mesh import init_device_mesh

    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    transformers.logging.disable_progress_bar()
    dist.init_process_group("gloo", store.as_uri(), world_size=RANKS, rank=rank)
    mesh = init_device_mesh("cpu", (RANKS,))
    for name, dtype in cells:
        model, batch = cases.load(name, getattr(torch, dtype))
        candidate, one = cases.sharded(model, cases.SUBJECTS[name], mesh), cases.first_of(batch)
        if rank == 0:
            found = correct(f"{name} {dtype} parallel", candidate, model, one)
            torch.save([(dtype, *found)], folder / f"{name} {dtype} parallel")
        for _ in range(2 * bool(rank)):
            tolmodel.record(candidate, kwargs=one)
    dist.destroy_process_group()


def faulty(label, name, model, inputs, rng):
    """For each fault: its name and module, whether locate placed it, and the peers' scores."""
    subject = cases.SUBJECTS[name]
    blocks, ours = subject.blocks(model), tolmodel.record(model, kwargs=inputs)
    for group in np.array_split(list(cases.FAULTS), -(-len(cases.FAULTS) // len(blocks))):
        chosen = [blocks[i] for i in sorted(rng.choice(len(blocks), len(group), replace=False))]
        faults = dict(zip(group.tolist(), chosen, strict=True))
        candidate, places = cases.planted(model, subject, faults)
        found = tolmodel.locate(candidate, model, kwargs=inputs)
        order, start = [x.name for x in found.modules], 0
        for fault, place in places.items():
            end = order.index(place) + 1
            first = next((x.name for x in found.modules[start:end] if x.verdict == "suspect"), None)
            if first != place:
                print(f"{label}: {fault} in {place}: got {first}; {found.modules[end - 1]}")
            alone = cases.planted(model, subject, {fault: faults[fault]})[0]
            yield fault, place, first == place, peer_scores(alone, ours, inputs)
            start = end
        if later := [x.name for x in found.modules[start:] if x.verdict == "suspect"]:
            print(f"{label}: also suspect: {later}")


def cost(label, model, inputs):
    wide = copy.deepcopy(model).double()
    given = {key: x.double() if x.is_floating_point() else x for key, x in inputs.items()}

    def seconds(call):
        start = time.process_time()
        with torch.no_grad():
            call()
        return time.process_time() - start

    forward = min(seconds(lambda: wide(**given)) for _ in range(2))
    candidate = cases.twin(model)
    whole = seconds(lambda: tolmodel.locate(candidate, model, kwargs=inputs))
    print(f"{label:36} {whole:.1f} s, or {whole / forward:.0f} float64 forward passes", flush=True)


def measure(name, dtype, folder, options):
    # An image model has no cache, and ONNX Runtime's CPU kernels have no bf16.
    absent = {"cached": name == "dinov2", "onnx": dtype == "bfloat16", "parallel": True}
    parts = {x: folder / f"{name} {dtype} {x}" for x in options.parts if not absent.get(x)}
    if not (parts := {part: path for part, path in parts.items() if not path.exists()}):
        return
    model, batch = cases.load(name, getattr(torch, dtype), options.full_size)
    for part, path in parts.items():
        if part == "cost":
            cost(path.name, model, cases.first_of(batch))
        elif part == "faults":
            rng = np.random.default_rng([options.seed, DTYPES.index(dtype)])
            found = faulty(path.name, name, model, cases.first_of(batch), rng)
            torch.save([(dtype, *x) for x in found], path)
        else:
            candidate, inputs = variant(part, name, model, batch, options.compiled)
            torch.save([(dtype, *correct(path.name, candidate, model, inputs))], path)


def table(good, bad):
    # With hindsight: the tightest threshold for each dtype that no correct variant exceeds.
    best = defaultdict(float)
    for dtype, _, scores in good:
        best[dtype] = max(best[dtype], *(score[3] for score in scores))
    peers = {
        "fixed 1e-5": lambda dtype, score: not score[1],
        "cosine 0.99": lambda dtype, score: not score[2] >= 0.99,
        "best fixed relative error": lambda dtype, score: not score[3] <= best[dtype],
    }
    alarms = {"locate": sum(found.first is not None for _, found, _ in good)}
    placed = {"locate": Counter(fault for _, fault, _, right, _ in bad if right)}
    for peer, fails in peers.items():
        alarms[peer] = sum(any(fails(dtype, x) for x in scores) for dtype, _, scores in good)
        placed[peer] = Counter()
        for dtype, fault, place, _, scores in bad:
            first = next((x[0] for x in scores if fails(dtype, x)), "")
            placed[peer][fault] += f"{first}.".startswith(f"{place}.")

    def row(label, cells):
        print(f"| {label} | {' | '.join(map(str, cells))} |")

    print()
    row("", alarms)
    row("---", ["---"] * len(alarms))
    row(f"false alarms, of {len(good)}", alarms.values())
    row(f"faults placed, of {len(bad)}", (x.total() for x in placed.values()))
    for fault, count in Counter(fault for _, fault, *_ in bad).items():
        row(f"{fault}, of {count}", (x[fault] for x in placed.values()))
    for dtype in DTYPES:
        if calls := [x for kind, found, _ in good if kind == dtype for x in found.modules]:
            gains = np.quantile([x.smallest_gain for x in calls], [0.5, 0.99], method="lower")
            print(
                f"{dtype}: {len(calls)} correct calls, {sum(x.verdict == 'unclear' for x in calls)}"
                f" unclear, at most {max(x.used for x in calls):.2f} used; smallest gain: median "
                f"{gains[0]:.2g}, 99th percentile {gains[1]:.2g}"
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for flag, choices in (("models", list(cases.SUBJECTS)), ("dtypes", DTYPES), ("parts", PARTS)):
        parser.add_argument(f"--{flag}", nargs="+", choices=choices, default=choices)
    parser.add_argument("--compiled", type=int, default=1, help="blocks to compile; 0 for all")
    parser.add_argument("--full-size", action="store_true", help="256 tokens, 224 pixels, 30 s")
    parser.add_argument("--seed", type=int, default=0, help="for the blocks that get the faults")
    parser.add_argument("--keep", type=Path, help="a folder of results to add to, and to report")
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch:
        (folder := options.keep or Path(scratch) / "results").mkdir(exist_ok=True)
        cells = [(name, dtype) for dtype, name in product(options.dtypes, options.models)]
        for name, dtype in cells:
            measure(name, dtype, folder, options)
        cells = [x for x in cells if not (folder / f"{x[0]} {x[1]} parallel").exists()]
        if "parallel" in options.parts and cells:
            torch.multiprocessing.spawn(on_rank, (Path(scratch) / "store", folder, cells), RANKS)
        good, bad = [], []
        for path in sorted(folder.iterdir()):
            kept = bad if path.name.endswith("faults") else good
            kept += torch.load(path, weights_only=False)
    table(good, bad)


if __name__ == "__main__":
    main()
