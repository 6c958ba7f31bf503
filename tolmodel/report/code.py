"""Python to paste: the call that reproduces a pair, and the assertion that it is meant for."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from tolmodel import ops
from tolmodel._version import __version__
from tolmodel.describe.inputs import Distribution, Given
from tolmodel.describe.orders import Blocked
from tolmodel.describe.problem import Problem
from tolmodel.formats import bf16, fp32, fp64
from tolmodel.model.analysis import Alternative
from tolmodel.ops.base import COMMON_ARGUMENTS
from tolmodel.report.layout import Section, pair

VERSION = f"tolmodel {__version__}"


def call(problem: Problem) -> str:
    """Needs only `import tolmodel`, and the test's own tensors where it names them."""
    if arguments := ops.of(problem).arguments:
        # One order however the call was written: what is computed, then how it is tested.
        own = [name for name in arguments if name not in COMMON_ARGUMENTS]
        order = ["op", "dtype", *dict(problem.parameters), *own, *COMMON_ARGUMENTS, *problem.stated]
        stated = {name: problem.stated[name] for name in order if name in problem.stated}
        return f"tolmodel.recommend({keywords(stated)})"
    # What cannot be written as a literal is stated as `...`, and becomes a variable of that name.
    options = [
        f"{name}={name}" if value is ... else keywords({name: value})
        for name, value in problem.stated.items()
        if name != "op"
    ]
    return f"tolmodel.recommend_for({', '.join(['fn, *args', *options])})"


def keywords(arguments: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={_literal(value, name)}" for name, value in arguments.items())


def caveats(title: str, listed: Sequence[Alternative]) -> Section:
    """Each with the arguments that would cover it."""
    return Section(title, [("", caveat(one)) for one in listed])


def caveat(one: Alternative) -> str:
    return f"{one.when}: " + (
        f"state {keywords(one.arguments)}" if one.arguments else "no pair here covers that"
    )


def _literal(value: Any, argument: str) -> str:
    """`value` as source. A tensor is a variable named after its argument."""
    if isinstance(value, Given):
        return argument.replace("inputs", "x")
    if isinstance(value, Distribution | Blocked):
        return f"tolmodel.{value!r}"
    if isinstance(value, Mapping):
        return f"dict({keywords(value)})"
    if isinstance(value, tuple):
        if len(value) == 1 and argument == "inputs":
            return _literal(value[0], argument)
        items = [_literal(item, f"{argument}{place}") for place, item in enumerate(value)]
        return f"({', '.join(items)}{',' if len(items) == 1 else ''})"
    if value is None or isinstance(value, int | float):
        return repr(value)
    return json.dumps(str(value))


def assertion(problem: Problem, atol: float, rtol: float) -> str:
    """In the test's own library. Sides of unlike formats are widened, never narrowed."""
    out, expected = problem.kernel.out_dtype, problem.reference.format
    if expected is None:
        expected = fp32 if ops.of(problem).rounds_input else fp64
    why, narrower = "", "actual" if expected.holds(out) else "expected"
    if expected != out:
        why = f"# Widen {narrower}: casting the other side down adds a rounding, and flakes.\n"
    if problem.kernel.library in ("jax", "numpy"):
        # numpy would do the comparison's own arithmetic in the narrow format, or refuse it.
        side = "{}" if out == expected and out.holds(fp32) else "np.asarray({}, np.float64)"
        sides = ", ".join(map(side.format, ("actual", "expected")))
        return f"{why}np.testing.assert_allclose({sides}, {pair(atol, rtol)})"
    widen = ".double()" * bool(why)
    if not why and out.precision < bf16.precision:
        why, widen = f"# Widen both: torch does not compare {out} with a tolerance.\n", ".float()"
    return f"{why}torch.testing.assert_close(actual{widen}, expected{widen}, {pair(atol, rtol)})"
