"""What `recommend_for` returns when it is asked for gradients."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any


class Gradients(tuple[Any, ...]):
    """One entry for each positional argument. `named` has keyword arguments and parameters.

    `gradients["fc.weight"]` reads those too. An entry is None where there is no gradient.
    """

    named: dict[str, Any]

    def __new__(cls, inputs: Iterable[Any], named: Mapping[str, Any] | None = None) -> "Gradients":
        self = super().__new__(cls, inputs)
        self.named = dict(named or {})
        return self

    def __getitem__(self, key: Any) -> Any:
        return self.named[key] if isinstance(key, str) else super().__getitem__(key)

    def __repr__(self) -> str:
        named = [f"{name}={entry!r}" for name, entry in self.named.items()]
        return f"Gradients({', '.join([*map(repr, self), *named])})"


@dataclass(frozen=True)
class WithGradients:
    """Unpacks as `outputs, gradients`. `grad_outputs` is what the backward pass started from."""

    outputs: Any
    gradients: Gradients
    grad_outputs: Any = field(repr=False, compare=False)

    def __iter__(self) -> Iterator[Any]:
        return iter((self.outputs, self.gradients))
