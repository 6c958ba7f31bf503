"""`tolmodel verify --all`: a standard set of ops on each device, as one report."""

import platform
import warnings
from collections.abc import Callable, Iterator, Sequence
from importlib.metadata import version
from itertools import product
from typing import Any

import torch
from tqdm import tqdm

from tolmodel._version import __version__
from tolmodel.describe.inputs import normal, uniform
from tolmodel.empirical.devices import ACCELERATORS, Device, as_device
from tolmodel.errors import ToleranceWarning
from tolmodel.formats import fp16
from tolmodel.platforms.names import as_hardware
from tolmodel.report.code import call

_SIZES: dict[str, dict[str, Any]] = {
    "sum": {"n": 4096},
    "mean": {"n": 1000},
    "cumsum": {"n": 1024},
    "index_add": {"n": 64},
    "dot": {"n": 1024},
    "matmul": {"k": 512},
    "conv": {"in_channels": 32, "kernel_size": 3},
    **{op: {"n": 1024} for op in ("softmax", "log_softmax", "logsumexp", "layer_norm", "rms_norm")},
    "attention": {"seq_len": 128, "head_dim": 64},
}
_ELEMENTS = 2**14


def cases() -> Iterator[tuple[str, str, dict[str, Any]]]:
    for (op, sizes), dtype in product(_SIZES.items(), ("bf16", "fp16", "fp32")):
        yield op, dtype, sizes
    # A float32 result shows the matrix unit's own error: its bias, and where it aligns.
    unit = {"k": 1024, "out_dtype": "fp32"}
    for dtype, inputs in product(("bf16", "fp16", "e4m3"), (normal(), uniform())):
        yield "matmul", dtype, unit | {"inputs": inputs}
    yield "matmul", "fp16", unit | {"inputs": (normal(0, fp16.smallest_normal / 4), normal())}
    yield "matmul", "e4m3", unit | {"fast_accum": True}
    yield "matmul", "fp32", unit | {"input_precision": "tf32"}


def report(
    recommend: Callable[..., Any],
    verify: Callable[..., Any],
    devices: Sequence[str] | None,
    **settings: Any,
) -> dict[str, Any]:
    """Each device is held to the pairs for its own hardware, against the true result."""
    chosen = [as_device(name) for name in devices or ("cpu", *ACCELERATORS)]
    found: dict[str, Any] = {}
    skipped = {one.name: why for one in chosen if (why := one.unavailable())}
    for name, device in zip(devices or ("cpu", *ACCELERATORS), chosen, strict=True):
        if device.name in skipped:
            continue
        hardware, results = as_hardware(name), []
        for op, dtype, description in tqdm(list(cases()), device.name, disable=None, leave=False):
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", ToleranceWarning)
                tol = recommend(
                    op, dtype, **description, hardware=hardware, numel=_ELEMENTS, reference="exact"
                )
            results.append({"call": call(tol.problem), **_outcome(verify, tol, name, settings)})
        found[device.name] = {"name": _card(device), "hardware": hardware, "results": results}
    ran = [
        one["passed"]
        for device in found.values()
        for one in device["results"]
        if "skipped" not in one
    ]
    libraries = {name: version(name) for name in ("torch", "numpy")}
    return {
        "passed": bool(ran) and all(ran),
        "versions": {
            "tolmodel": __version__,
            "python": platform.python_version(),
            **libraries,
            "cuda": torch.version.cuda,
            "hip": torch.version.hip,
        },
        "devices": found,
        "skipped": skipped,
    }


def _outcome(
    verify: Callable[..., Any], tol: Any, device: str, settings: dict[str, Any]
) -> dict[str, Any]:
    try:
        verified = verify(tol, devices=device, **settings)
    except RuntimeError as error:  # One op that a device lacks must not lose the whole report.
        return {**tol, "passed": False, "error": str(error)}
    if not verified.devices:
        return {**tol, "skipped": "; ".join(verified.skipped.values())}
    return {**tol, **next(iter(verified.devices.values())).to_dict()}


def _card(device: Device) -> str:
    if device.is_cpu:
        return (
            device.name
            if device.gpus
            else f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
        )
    name = getattr(getattr(torch, device.target.type), "get_device_name", None)
    return name(device.target) if name else platform.platform()
