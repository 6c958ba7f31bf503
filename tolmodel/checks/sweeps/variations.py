"""The table of what a sweep varies, and a case: sizes, a seed, and changes to the arguments."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from tolmodel.checks.sweeps import history, hostile

SIZES, VALUES, LAYOUT, HISTORY, PROPAGATION = "sizes", "values", "layout", "history", "propagation"


@dataclass(frozen=True)
class Variation:
    """Each of `amounts` has the arguments of `change` for one case. In `words`, {} is a tensor."""

    kind: str
    change: Callable[..., Any]
    words: str
    amounts: tuple[tuple[Any, ...], ...] = ((),)
    # Whether its amount is a multiple of the tensor's typical value.
    relative: bool = False
    # The amount that changes next to nothing. Shrinking moves toward it.
    mildest: float | None = None


def _each(*amounts: float) -> tuple[tuple[float], ...]:
    return tuple((x,) for x in amounts)


# Each scale takes values near 1 past one limit. 2^-20: squares under any eps; fp16's subnormals.
# 2^-8: squares near an eps of 1e-5. 16: exp overflows fp16. 128: exp overflows float32, and squares
# fp16. 2^17: the values themselves overflow fp16.
_SCALES = _each(128, 2.0**-8, 2.0**17, 2.0**-20, 16)
# A mean of 32 leaves bfloat16 two bits of the spread. At 2^11, a variance from the mean of squares
# has lost float32's. At -256, every exp underflows. -2^15 is under the -1e4 that often stands for
# minus infinity, and still in fp16's range.
_MEANS = _each(32, -256, 2048, -(2**15))
# A masked load is often sent to the first element, and a missing mask reaches the next row.
_PLACES = ("nan", -1, 0), ("inf", -1, -1), ("nan", 0, 0), ("-inf", 0, -1)
_ELEMENT = "with {1} in row {2} and column {3} of {0}"

VARIATIONS = {
    "scale": Variation(VALUES, hostile.scaled, "with {} scaled by {:g}", _SCALES, mildest=1),
    "mean": Variation(VALUES, hostile.shifted, "with a mean of {1:g} in {0}", _MEANS, True, 1 / 8),
    "negative": Variation(VALUES, hostile.negative, "with no positive value in {}"),
    "positive": Variation(VALUES, hostile.positive, "with no negative value in {}"),
    "uneven_rows": Variation(
        VALUES, hostile.uneven_rows, "with rows of {} {:g} times apart", _each(256), mildest=1
    ),
    "outliers": Variation(
        VALUES, hostile.outliers, "with outliers of {1:g} in {0}", _each(512), True, 1
    ),
    "zero_rows": Variation(VALUES, hostile.zero_rows, "with rows of zeros in {}"),
    "zeros": Variation(VALUES, hostile.zeros, "with nothing but zeros in {}"),
    "constant_rows": Variation(VALUES, hostile.constant_rows, "with constant rows in {}"),
    "ties": Variation(VALUES, hostile.tied, "with ties in {}"),
    "subnormals": Variation(VALUES, hostile.subnormal, "with subnormals in {}"),
    "nonfinite": Variation(VALUES, hostile.with_element, _ELEMENT, _PLACES),
    "propagation": Variation(PROPAGATION, hostile.with_element, _ELEMENT, _PLACES),
    # The second is how attention's heads and tokens lie.
    "transposed": Variation(LAYOUT, hostile.transposed, "with {} transposed", _each(-1, -2)),
    "sliced": Variation(LAYOUT, hostile.sliced, "with {} sliced from a larger tensor"),
    "strided": Variation(LAYOUT, hostile.strided, "with a gap after each element of {}"),
    "offset": Variation(LAYOUT, hostile.offset, "with {} offset by one element, amid NaN"),
    "broadcast": Variation(LAYOUT, hostile.broadcast, "with {} broadcast by a stride of 0"),
    "again": Variation(HISTORY, history.called_again, "in a second call on the same arguments"),
    "refilled": Variation(
        HISTORY, history.refilled, "after a call on other values at the same addresses"
    ),
    "later": Variation(HISTORY, history.called_later, "once a later call has been made"),
}


@dataclass(frozen=True)
class Step:
    """One change. `target` is a tensor as the reproducing lines name it; none for history."""

    name: str
    target: str = ""
    amount: tuple[Any, ...] = ()

    @property
    def variation(self) -> Variation:
        return VARIATIONS[self.name]

    def __str__(self) -> str:
        return self.variation.words.format(self.target, *self.amount)


@dataclass(frozen=True)
class Case:
    sizes: Mapping[str, Any]
    seed: int
    steps: tuple[Step, ...] = ()

    @property
    def name(self) -> str:
        """Its steps are all of one variation."""
        return self.steps[0].name if self.steps else "plain"

    @property
    def kind(self) -> str:
        return self.steps[0].variation.kind if self.steps else SIZES

    @property
    def is_hostile(self) -> bool:
        """Whether it changes the values, as a broadcast does too."""
        return self.kind == VALUES or self.name == "broadcast"

    def __str__(self) -> str:
        sizes = ", ".join(f"{name}={spelled(x)}" for name, x in self.sizes.items())
        return ", ".join(filter(None, (sizes, *map(str, self.steps)))) or "the arguments as made"


def spelled(value: Any) -> str:
    """As Python writes it, which the repr of a JAX or numpy dtype does not."""
    if isinstance(value, type) and value.__module__ in ("jax.numpy", "numpy", "ml_dtypes"):
        return f"{value.__module__}.{value.__name__}"
    if type(value).__module__.startswith("numpy"):
        return repr(value.item() if hasattr(value, "item") else str(value))
    return str(getattr(value, "__name__", "") or repr(value))
