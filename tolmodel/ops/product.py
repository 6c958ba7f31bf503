"""What dot, matmul and conv share: two operands, matrix units, TF32 and a bias."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tolmodel.describe import layout
from tolmodel.describe.inputs import Given, Input, as_input, normal
from tolmodel.describe.kernel import (
    PRODUCT_ARGUMENTS,
    Kernel,
    Parser,
    check_precision,
    value_format,
)
from tolmodel.describe.problem import Problem
from tolmodel.formats import Format, fp32, tf32
from tolmodel.model.analysis import Alternative
from tolmodel.model.sums.comparison import Side
from tolmodel.ops import caveats
from tolmodel.ops.base import COMMON_ARGUMENTS, register
from tolmodel.ops.reduction import Reduction
from tolmodel.ops.sum import AlongAxis
from tolmodel.platforms.hardware import USUAL_GPUS


def _operand_formats(value: Any, argument: str) -> Format | tuple[Format, ...]:
    if not isinstance(value, tuple | list):
        return value_format(value, argument)
    if len(value) != 2:
        raise ValueError(f"{argument} must be one format, or one for each of the two operands")
    return tuple(value_format(one, argument) for one in value)


def _as_bias(value: Any, argument: str) -> Input | bool:
    return bool(value) if isinstance(value, bool | np.bool_) else as_input(value, argument)


TWO_OPERANDS: dict[str, Parser] = COMMON_ARGUMENTS | PRODUCT_ARGUMENTS | {"dtype": _operand_formats}
WITH_BIAS: dict[str, Parser] = TWO_OPERANDS | {"bias": _as_bias}


class Product(Reduction):
    meanings = Reduction.meanings | {"k": "products in each result", "bias": "added to each result"}
    operand_count = 2

    def operands_and_bias(
        self, stated: Mapping[str, Any]
    ) -> tuple[tuple[Format, ...], tuple[Input, ...], Input | None]:
        """The bias is `bias`, or a third entry of `inputs`; True means a standard normal one."""
        inputs, bias = stated.get("inputs", ()), stated.get("bias", False)
        if len(inputs) == 3 and bias is False:
            stated, bias = {**stated, "inputs": inputs[:2]}, inputs[2]
        dtypes, inputs = self.operands(stated, 2)
        bias = normal() if bias is True else bias or None
        if bias is not None and isinstance(bias, Given) != isinstance(inputs[0], Given):
            raise ValueError("bias must be a tensor where the inputs are, and else a distribution")
        if bias is None and "bias_after_cast" in stated:
            raise ValueError("bias_after_cast needs a bias, such as bias=tolmodel.normal()")
        return dtypes, inputs, bias

    def side(self, problem: Problem, kernel: Kernel) -> Side:
        check_precision(kernel, problem.dtypes)
        maybe = kernel.default_precision if problem.dtypes == (fp32, fp32) else None
        if (
            kernel is problem.kernel
            and kernel.input_rounding
            and not (kernel.input_precision or maybe)
        ):
            raise ValueError(
                "input_rounding says how inputs reach TF32: add input_precision='tf32'"
            )
        after, biased = kernel.bias_after_cast, dict(problem.parameters).get("bias") is not None
        ways = (False, True) if after is None else (after,)
        return Side(kernel, problem.dtypes, bias_after_cast=ways * biased, maybe_narrowed=maybe)

    def on_matrix_units(self, problem: Problem, side: Side) -> bool:
        return any(plan and plan[0].core for plan in side.plans(self.length(problem)))

    def assumptions(self, problem: Problem, side: Side) -> list[str]:
        found = super().assumptions(problem, side)
        if self.on_matrix_units(problem, side) or not side.kernel.device.cpu:
            kernel, device = side.kernel, side.kernel.device
            usual = "a CPU and " * device.cpu + f"each of {', '.join(USUAL_GPUS)}"
            names = usual if device.like == USUAL_GPUS else kernel.hardware
            found.append(f"Covers {names}. The matrix units {device.evidence}.")
        if fmt := side.maybe_narrowed:
            found.append(
                f"Allows for float32 operands cut to {'TF32' if fmt == tf32 else fmt}, as "
                f"{side.kernel.library}'s {self.name} does by default there. State hardware='cpu' "
                "or input_precision='ieee' to remove this allowance."
            )
        return found

    def alternatives(self, problem: Problem, side: Side) -> list[Alternative]:
        found = [Alternative("it runs on CPUs only", {"hardware": "cpu"})] * side.kernel.device.cpu
        if not self.on_matrix_units(problem, side):
            found = super().alternatives(problem, side)
        if side.maybe_narrowed:
            found.append(Alternative("reduced precision is turned off", {"input_precision": fp32}))
        return [*found, *caveats.of_product(problem, self.length(problem))]

    def checked_bias(self, problem: Problem, shape: tuple[int, ...]) -> Any:
        """The bias tensor, broadcast to the result's shape; None without one."""
        if (bias := problem["bias"]) is None:
            return None
        layout.largest_magnitude(bias, problem.kernel.out_dtype, "bias")
        if len(bias.shape) > len(shape) or any(
            size not in (1, full) for size, full in zip(bias.shape[::-1], shape[::-1], strict=False)
        ):
            raise ValueError(f"bias of shape {bias.shape} does not fit the result's {shape}")
        return layout.broadcast(layout.native(bias), shape)


@register
class Dot(Product, AlongAxis):
    name = "dot"
    summary = "a sum of n products"
    arguments = {**AlongAxis.arguments, **TWO_OPERANDS}
    del arguments["bias_after_cast"]
