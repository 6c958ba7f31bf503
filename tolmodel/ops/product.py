"""What dot, matmul and conv share: two operands, matrix units, TF32 and a bias."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tolmodel.describe import layout
from tolmodel.describe.inputs import Given, Input, as_input, normal
from tolmodel.describe.kernel import PRODUCT_ARGUMENTS, Kernel, Parser, value_format
from tolmodel.describe.problem import Problem
from tolmodel.formats import Format, fp32, tf32
from tolmodel.model.analysis import Alternative
from tolmodel.model.sums.comparison import Side
from tolmodel.ops.base import COMMON_ARGUMENTS, register
from tolmodel.ops.reduction import Reduction
from tolmodel.ops.sum import AlongAxis
from tolmodel.platforms.hardware import GPUS, has_tf32
from tolmodel.platforms.libraries import TF32_BY_DEFAULT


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
        if kernel.input_precision and not set(problem.dtypes) <= {fp32, tf32}:
            raise ValueError(f"input_precision='tf32' is for float32 inputs, not {problem.dtype}")
        maybe_tf32 = tf32 if self.allows_tf32(problem, kernel) else None
        if kernel.input_rounding and not (kernel.input_precision or maybe_tf32):
            raise ValueError(
                "input_rounding says how inputs reach TF32: add input_precision='tf32'"
            )
        after, biased = kernel.bias_after_cast, dict(problem.parameters).get("bias") is not None
        ways = (False, True) if after is None else (after,)
        return Side(kernel, problem.dtypes, bias_after_cast=ways * biased, maybe_tf32=maybe_tf32)

    def allows_tf32(self, problem: Problem, kernel: Kernel) -> bool:
        single = problem.dtypes == (fp32, fp32) and kernel.accum_dtype == fp32
        by_default = kernel.torch_allowance and self.name in TF32_BY_DEFAULT
        return by_default and single and has_tf32(kernel.hardware)

    def on_matrix_units(self, problem: Problem, side: Side) -> bool:
        return any(plan and plan[0].core for plan in side.plans(self.length(problem)))

    def assumptions(self, problem: Problem, side: Side) -> list[str]:
        found = super().assumptions(problem, side)
        if self.on_matrix_units(problem, side):
            hardware = side.kernel.hardware
            names = f"a CPU and each of {', '.join(GPUS)}" if hardware == "any" else hardware
            found.append(
                f"Covers {names}. Tensor cores truncate, which adds a bias; their parameters are "
                "published ones, checked by emulation only."
            )
        return found

    def alternatives(self, problem: Problem, side: Side) -> list[Alternative]:
        kernel = side.kernel
        if not self.on_matrix_units(problem, side):
            found = super().alternatives(problem, side)
            if problem.dtypes == (fp32, fp32) and kernel.device.gpu and not kernel.input_precision:
                when = "it runs as TF32, as Triton's tl.dot does by default"
                found.append(Alternative(when, {"input_precision": tf32}))
            return found
        return [Alternative("it runs on CPUs only", {"hardware": "cpu"})] * (
            kernel.hardware == "any"
        )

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
