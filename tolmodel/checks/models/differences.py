"""How a module of the candidate differs from the model's, as far as can be read from the two."""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from inspect import isroutine
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tolmodel.checks.models.outputs import is_dense, is_quantized
from tolmodel.checks.models.recording import plain_name
from tolmodel.formats import as_format

# Settings that say how a result is got or returned, and not what it is.
_OF_NO_EFFECT = (
    *("_", "inplace", "gradient_checkpointing", "use_cache", "return_dict", "output_"),
    *("transformers_version", "architectures", "name_or_path", "dtype", "torch_dtype", "training"),
)


class Difference(NamedTuple):
    text: str
    # Whether it changes the mathematics. Another class alone is what a faster kernel has too.
    matters: bool = True


def differences(twins: Mapping[str, tuple[nn.Module, nn.Module]]) -> dict[str, list[Difference]]:
    """For each name, between the candidate's module and the model's."""
    found, configs = {}, set[int]()
    for name, (theirs, ours) in twins.items():
        own = [
            *(_classes(theirs, ours) if name else ()),
            *_settings(vars(theirs), vars(ours), "its "),
        ]
        # Many modules hold one configuration, which is told once.
        one, other = (vars(x).get("config") for x in (theirs, ours))
        if hasattr(one, "__dict__") and hasattr(other, "__dict__") and id(other) not in configs:
            configs.add(id(other))
            own += _settings(vars(one), vars(other), "its config.")
        if own := own + list(_weights(theirs, ours)):
            found[name] = own
    return found


def rounded_buffers(names: Iterable[str], dtype: Any) -> dict[str, list[Difference]]:
    """The same for a recording, from the full names of the buffers that it shows to be cast."""
    found: dict[str, list[Difference]] = {}
    for name in names:
        module, _, own = plain_name(name).rpartition(".")
        found.setdefault(module, []).append(_rounded(own, dtype))
    return found


def _rounded(name: str, dtype: torch.dtype) -> Difference:
    return Difference(f"its {name} is rounded to {as_format(dtype)}")


def _classes(theirs: nn.Module, ours: nn.Module) -> Iterator[Difference]:
    theirs, ours = (getattr(x, "_orig_mod", x) for x in (theirs, ours))
    if (one := type(theirs).__name__) != (other := type(ours).__name__):
        # With neither weights nor parts, as in an activation, the class is the function.
        bare = not any(next(x.parameters(), None) is not None or x._modules for x in (theirs, ours))
        yield Difference(f"it is a {one} in the candidate, and a {other} in the model", bare)
    if (
        theirs.training != ours.training
        and not ours._modules
        and (ours._buffers or "p" in vars(ours))
    ):
        yield Difference(f"its training is {theirs.training}, not {ours.training}")


def _settings(
    theirs: Mapping[str, Any], ours: Mapping[str, Any], whose: str
) -> Iterator[Difference]:
    for name, value in ours.items():
        if name not in theirs or not isinstance(name, str) or name.startswith(_OF_NO_EFFECT):
            continue
        if isinstance(value, dict) and isinstance(theirs[name], dict):
            yield from _settings(theirs[name], value, f"{whose}{name}.")
        one, other = _spelled(theirs[name]), _spelled(value)
        # 1 and 1.0 are spelled differently, and two equal partials are not `==`.
        if one and other and one != other and theirs[name] != value:
            yield Difference(f"{whose}{name} is {one}, not {other}")


def _spelled(value: Any) -> str:
    """Nothing for what is no plain setting."""
    if value is None or isinstance(value, int | float | str):
        return repr(value)
    if isinstance(value, tuple | list):
        parts = [_spelled(x) for x in value]
        return f"({', '.join(parts)})" * all(parts)
    if isinstance(value, partial):
        keywords = (f"{name}={_spelled(x)}" for name, x in value.keywords.items())
        return f"{_spelled(value.func)}({', '.join(keywords)})"
    return getattr(value, "__name__", "") if isroutine(value) else ""


def _weights(theirs: nn.Module, ours: nn.Module) -> Iterator[Difference]:
    held, own = ({**x._parameters, **x._buffers} for x in (theirs, ours))
    for name, x in own.items():
        if name not in held or (y := held[name]) is x:
            continue
        if x is None or y is None:
            yield Difference(f"only the {'candidate' if x is None else 'model'} has its {name}")
        elif is_quantized(y) and not is_quantized(x):
            yield Difference(
                f"its {name} is quantised ({type(y).__name__}), and quantisation is not rounding: "
                "give the model the dequantised weights, or name the module in accept="
            )
        elif x.shape == y.shape and all(
            is_dense(z) and not hasattr(z, "device_mesh") for z in (x, y)
        ):
            x, y = (z.detach().dequantize() if is_quantized(z) else z.detach() for z in (x, y))
            if not _same(x.to(y), y):
                yield Difference(f"its {name} holds other values")
            elif name in ours._buffers and not _same(x, y.to(x)):
                yield _rounded(name, y.dtype)


def _same(x: Tensor, y: Tensor) -> bool:
    if x.itemsize == 1:
        x, y = x.view(torch.uint8), y.view(torch.uint8)
    return torch.equal(x, y) or torch.equal(x.nan_to_num(), y.nan_to_num())
