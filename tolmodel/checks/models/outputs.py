"""The tensors in what a module returns: tuples, lists, dicts and output classes."""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor


def tensors_of(output: Any) -> dict[str, Any]:
    """Each array by its path, in order. Objects within, such as caches, are left alone."""
    found: dict[str, Any] = {}
    _collect(output, "", found)
    return found


def labelled(output: Any) -> dict[str, Any]:
    """The same, but the first has the empty label: it is the output, however it is wrapped."""
    return {path if i else "": x for i, (path, x) in enumerate(tensors_of(output).items())}


def is_array(value: Any) -> bool:
    return isinstance(value, (Tensor, np.ndarray)) or hasattr(value, "__array__")


def _collect(value: Any, path: str, found: dict[str, Any]) -> None:
    if is_array(value):
        found[path] = value
        return
    for key, item in _parts(value, path).items():
        _collect(item, f"{path}.{key}" if path else str(key), found)


def _parts(value: Any, path: str) -> dict[Any, Any]:
    if value is None:
        return {}
    if isinstance(value, (tuple, list)):
        return dict(enumerate(value))
    if isinstance(value, Mapping):
        return dict(value.items())
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    if path or isinstance(value, torch.nn.Module) or not hasattr(value, "__dict__"):
        return {}
    return {key: x for key, x in vars(value).items() if isinstance(x, Tensor)}


def replaced(value: Any, tensors: Mapping[str, Tensor], path: str = "") -> Any:
    """A copy of the containers, with other tensors at these paths."""
    if is_array(value):
        return tensors.get(path, value)
    old = _parts(value, path)
    new = {k: replaced(x, tensors, f"{path}.{k}" if path else str(k)) for k, x in old.items()}
    changed = {key: x for key, x in new.items() if x is not old[key]}
    if not changed:
        return value
    if isinstance(value, tuple):
        return getattr(value, "_make", type(value))(new.values())
    value = copy.copy(value)
    for key, x in changed.items():
        if isinstance(value, list | Mapping):
            value[key] = x  # type: ignore[index]
        else:
            object.__setattr__(value, key, x)
    return value


def first_input(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Tensor | None:
    first = next((x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)), None)
    return first if first is not None and first.is_floating_point() else None


def is_dense(x: Any) -> bool:
    """Whether it holds plain real numbers."""
    return (
        isinstance(x, Tensor)
        and x.layout == torch.strided
        and not (x.is_nested or x.is_meta or x.is_quantized or x.is_complex())
    )
