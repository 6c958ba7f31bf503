"""Refuses a trace that cannot fit in memory, before it is allocated."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch
from tqdm import tqdm

from tolmodel.tracing.graph import Node, Store, View


class TooLarge(MemoryError, ValueError):
    def __init__(self, cause: str) -> None:
        super().__init__(f"{cause}. Trace fn on smaller tensors, or describe it to recommend.")


def check(values: float, device: torch.device, what: str) -> None:
    """That so many float64 values fit where the device's ops are replayed."""
    if 8 * values > (limit := _limit(device)):
        need, have = (tqdm.format_sizeof(x, "B") for x in (8 * values, limit))
        raise TooLarge(f"{what} needs {need} in float64, and the limit is the {have} of memory")


def check_replay(nodes: list[Node], outputs: list[View]) -> None:
    """A lower bound: what is alive at once, and each output's true values and deviations."""
    alive: set[Store] = set()
    size = peak = 0
    for node in nodes:
        for store in {view.store for view in (*node.reads, *node.results) if view} - alive:
            alive.add(store)
            size += store.size * store.dtype.is_floating_point
        peak = max(peak, size)
        size -= sum(x.size * x.dtype.is_floating_point for x in node.frees if x.initial is None)
    if outputs:
        check(peak + 2 * sum(x.numel for x in outputs), outputs[0].store.device, "replaying fn")


@contextmanager
def explained() -> Iterator[None]:
    """An allocator's failure, as the refusal that could not be made in advance."""
    try:
        yield
    except RuntimeError as error:
        if not any(words in str(error) for words in ("can't allocate memory", "out of memory")):
            raise
        raise TooLarge(f"tracing fn went past the limit of memory ({error})") from None


@cache
def _limit(device: torch.device) -> float:
    if device.type == "cuda" and torch.cuda.is_available():
        return torch.cuda.get_device_properties(device).total_memory
    # Windows has no sysconf; there the allocator's own failure is explained.
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if os.name != "nt" else 2.0**44
