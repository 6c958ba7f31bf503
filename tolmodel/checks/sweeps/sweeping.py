"""The public call. It imports torch when it is called."""

import inspect
import numbers
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from tolmodel.checks.kernels.checking import check
from tolmodel.checks.sweeps.report import Swept
from tolmodel.describe import values
from tolmodel.describe.problem import DEFAULT_FLAKE_RATE
from tolmodel.errors import CheckFailed, ToleranceWarning, require_torch, suggestion


def sweep(
    kernel: Callable[..., Any],
    fn: Callable[..., Any],
    make: Any,
    *,
    sizes: Mapping[str, Any] | None = None,
    cases: int = 60,
    seed: int = 0,
    vary: str | Iterable[str] | None = None,
    keep: Any = (),
    **options: Any,
) -> Swept:
    """Look for an input on which `kernel` fails `check`, and shrink it.

        sweep(my_kernel, torch.mm, make, sizes=dict(m=range(1, 300), dtype=[bf16, fp16]))

    It varies sizes, values, layouts and earlier calls. Returns a report of what was tried, and of
    what it could not have seen.

    Args:
        kernel, fn: As for `check`.
        make: A function that returns the arguments: a tuple, or a dict of keywords. The global
            generators are seeded for it, and then restored. A tuple of examples serves too.
        sizes: For each of `make`'s keywords, the values that the kernel supports.
        cases: How many cases to try.
        seed: The same seed gives the same cases.
        vary: Some of "sizes", "values", "layout" and "history", which are the default, or single
            variations such as "scale". "propagation" demands NaN and infinity exactly as in `fn`.
        keep: The arguments, by position or name, whose values must stay as made.
        options: Those of `check`. `flake_rate` is for the whole sweep. `ignore` and `grad_outputs`
            may be functions of the arguments.

    Raises:
        CheckFailed: A case fails, or the kernel raises an error on it. The message says what
            matters, and `.report` has the `.sizes` and `.args` of the smallest case found.
    """
    __tracebackhide__ = True
    for name, function in (("kernel", kernel), ("fn", fn)):
        if not callable(function):
            raise TypeError(
                f"{name} must be a function or a module, as in sweep(kernel, fn, make); "
                f"got {type(function).__name__}"
            )
    known = [
        x.name for x in inspect.signature(check).parameters.values() if x.kind == x.KEYWORD_ONLY
    ]
    for name in options.keys() - known:
        own = ["sizes", "cases", "seed", "vary", "keep"]
        raise TypeError(f"sweep has no option {name!r}. {suggestion(name, own + known)}")
    flake_rate = values.flake_rate(options.get("flake_rate", DEFAULT_FLAKE_RATE))
    count, seed = values.size(cases, "cases"), values.integer(seed, "seed")
    if seed < 0:
        raise ValueError(f"seed must not be negative; got {seed}")
    require_torch("sweep, even on a JAX function,")
    from tolmodel.checks.sweeps.inputs import Subject
    from tolmodel.checks.sweeps.searching import search

    subject = Subject(kernel, fn, make, () if keep is None else keep, options)
    report, error = search(subject, _sizes(sizes, make), _varied(vary), count, seed, flake_rate)
    if report.failure:
        raise CheckFailed(report.explain(), report) from error
    for warning in report.warnings if report else [f"The sweep saw little: {report.cause}."]:
        warnings.warn(warning, ToleranceWarning, stacklevel=2)
    return report


def _sizes(sizes: Any, make: Any) -> dict[str, Sequence[Any]]:
    """Whole numbers in ascending order, and anything else as given."""
    sizes = {} if sizes is None else sizes
    if not isinstance(sizes, Mapping):
        raise TypeError(f"sizes must be a dict, such as dict(n=range(1, 300)); got {sizes!r:.60}")
    if callable(make):
        try:
            inspect.signature(make).bind(**sizes)
        except TypeError as error:
            raise TypeError(f"sizes must have the keywords of make: {error}") from None
    elif sizes:
        raise TypeError("with sizes, make must be a function that takes them as keywords")
    elif not (isinstance(make, tuple | list | dict) or hasattr(make, "shape")):
        raise TypeError(f"make must be a function or a tuple of arguments; got {make!r:.60}")
    found: dict[str, Sequence[Any]] = {}
    for name, given in sizes.items():
        if isinstance(given, range):
            found[name] = given if given.step > 0 else given[::-1]
        else:
            several = isinstance(given, Iterable) and not isinstance(given, str | type)
            some = list(given) if several else [given]
            whole = all(isinstance(x, numbers.Integral) and not isinstance(x, bool) for x in some)
            ordered = sorted(some, key=repr) if isinstance(given, set | frozenset) else some
            found[name] = sorted(set(map(int, some))) if whole else ordered
        if not found[name]:
            raise ValueError(f"sizes has no value for {name}")
    return found


def _varied(vary: Any) -> set[str]:
    """ "sizes", and the names of the variations."""
    from tolmodel.checks.sweeps.variations import HISTORY, LAYOUT, SIZES, VALUES, VARIATIONS

    kinds = [SIZES, VALUES, LAYOUT, HISTORY]
    choices = {x: {k for k, one in VARIATIONS.items() if one.kind == x} or {x} for x in kinds}
    choices |= {x: {x} for x in VARIATIONS}
    if vary is not None:
        kinds = list(vary) if isinstance(vary, Iterable) and not isinstance(vary, str) else [vary]
    return {name for x in kinds for name in values.choice(x, "vary", choices)}
