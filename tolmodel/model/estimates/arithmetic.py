"""Lines of plain arithmetic, and the ones that every estimate has."""

import math
from dataclasses import dataclass, field

import numpy as np
from scipy.special import ndtri

from tolmodel.describe import layout
from tolmodel.describe.inputs import Given, Input
from tolmodel.describe.problem import Problem
from tolmodel.formats import Format, as_float64, gather
from tolmodel.formats.scaled import Scaled
from tolmodel.model.errors.one_rounding import BINADE_MEAN
from tolmodel.model.fit import rtol_floor

_NAMES = vars(math) | {"min": min, "max": max, "abs": abs, "__builtins__": {}}
_SAMPLE = 2**12
# The RMS error of rounding to nearest, over half an ULP at its largest: 0.42.
RMS = f"{math.sqrt(BINADE_MEAN / 3):.2f}"
# The mean of an ULP over a binade, as a share of its largest: 1 / (2 ln 2).
MEAN = f"{1 / (2 * math.log(2)):.2f}"
# The parts of formulas that a reviewer would ask about.
_LEGEND = {
    f"{RMS} * ": f"{RMS} * 2**-p is the RMS error of one rounding to p bits "
    "(bf16 has 8, fp16 11, float32 24)",
    f"{MEAN} * ": f"{MEAN} * 2**-p is the mean loss of one cut to p bits",
    "**2 / (2 * pi)": "the error is normal noise times the running sum's own normal "
    "swing (size / pi), and such a product passes z**2 / 2 as rarely as one factor passes z",
    " / sqrt(12)": "size / sqrt(12) is how far a running sum's average lies from half the result",
    "* z / 3": "z / 3 is its share that grows with the result",
    "max(z / ": "max(z / parts, 1) allows for parts that are far larger than usual, and cancel",
}


@dataclass(frozen=True)
class Line:
    """`name = formula`, a Python expression that gives `value`, and `why` in a few words."""

    name: str
    formula: str
    value: float
    why: str


@dataclass
class Estimate:
    """Lines that end in atol and rtol. `omits` is the main thing that only the solver follows."""

    lines: list[Line] = field(default_factory=list)
    omits: str = "where in its binade each value lies"

    def add(self, name: str, formula: str, why: str) -> None:
        formula = formula.replace(" / sqrt(1)", "")
        self.lines.append(Line(name, formula, self.value(formula), why))

    def value(self, formula: str) -> float:
        """Formulas hold our own names and numbers, never a caller's text."""
        return float(eval(formula, _NAMES | {line.name: line.value for line in self.lines}))

    @property
    def legend(self) -> list[str]:
        formulas = " ".join(line.formula for line in self.lines)
        return [meaning for part, meaning in _LEGEND.items() if part in formulas]

    @property
    def pair(self) -> tuple[float, float]:
        return self.value("atol"), self.value("rtol")

    def add_z(self, problem: Problem, most: str = "") -> None:
        """P(|error| > z deviations) <= exp(-z^2 / 2) for a normal error, on each element."""
        z = f"sqrt(2 * log({max(problem.numel, 1)} / {problem.flake_rate:g}))"
        why = "deviations, at the flake rate" + " or at the hard bound" * bool(most)
        self.add("z", f"min({z}, {most})" if most else z, why)

    def add_pair(self, problem: Problem, absolute: list[str], relative: list[str]) -> "Estimate":
        """The last two lines. rtol starts from the rounding of the result itself."""
        why = "the error near zero" if absolute else "errors shrink with the result"
        self.add("atol", " + ".join(absolute) or "0", why)
        floor, name = rtol_floor(problem)
        self.add(
            "rtol",
            " + ".join([number(floor), *relative]),
            name.partition(",")[0] + ", and the relative errors" * bool(relative),
        )
        return self


def of_nothing() -> Estimate:
    return Estimate([Line(name, "0", 0.0, "nothing is computed") for name in ("atol", "rtol")])


def number(x: float) -> str:
    """Three digits; a small power of two as such."""
    mantissa, exponent = math.frexp(x)
    return f"2**{exponent - 1}" if mantissa == 0.5 and exponent < -1 else f"{x:.3g}"


def half_ulp(fmt: Format) -> str:
    return number(fmt.unit_roundoff)


def code_step(fmt: Scaled, source: Input, count: float) -> str:
    """The step between the smallest codes, where the largest of `count` values sets the scale."""
    if isinstance(source, Given):
        reach = math.sqrt(2 * math.log(max(count, 1)))
        largest = abs(moments(source)[0]) + deviation_of(source) * reach
    else:
        ends = source.at_score(np.array([1, -1]) * ndtri(0.25 / max(count, 1)))
        largest = float(np.abs(ends).max())
    # A scale that is a power of two may leave half of the codes' range unused.
    steps = fmt.element.max / fmt.element.smallest_subnormal / (1 + fmt.is_mx)
    return f"{number(largest)} / {number(steps)}"


def deviation_of(source: Input) -> float:
    mean, root = moments(source)
    return math.sqrt(max(root**2 - mean**2, 0))


def moments(source: Input) -> tuple[float, float]:
    """The mean and the root mean square: of even quantiles, or of an even sample of a tensor."""
    if isinstance(source, Given):
        array, count = layout.native(source), math.prod(source.shape)
        places = np.random.default_rng(0).integers(count, size=_SAMPLE)
        x = (
            gather(array, np.unravel_index(places, source.shape))
            if count > _SAMPLE
            else as_float64(array)
        )
    else:
        x = source.at_score(ndtri((np.arange(_SAMPLE) + 0.5) / _SAMPLE))
    x = x[np.isfinite(x)]
    top = float(np.abs(x).max(initial=0))
    return (
        (top * float(np.mean(x / top)), top * math.sqrt(np.mean((x / top) ** 2)))
        if top
        else (0.0, 0.0)
    )
