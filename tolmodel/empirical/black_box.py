"""Feeding a caller's reduction with rows that are zero but for a few chosen terms."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from tolmodel.describe.kernel import value_format
from tolmodel.errors import require_torch
from tolmodel.formats import Array, Format, array_format, as_float64, bf16, fp32, tf32
from tolmodel.ops import OPS
from tolmodel.ops.reduction import Reduction

PROBED = {name: op for name, op in OPS.items() if isinstance(op, Reduction) and op.probed}
# Every call has one shape, since a kernel may choose its order by shape.
_ROWS, _CALL_VALUES = 64, 2**22

# A row's nonzero terms, by position. A product's may be given as its two factors.
Row = Mapping[int, float | tuple[float, float]]


class BlackBox:
    """`fn` gets torch tensors, or numpy arrays where `dtype` is a numpy, ml_dtypes or JAX one."""

    def __init__(
        self, fn: Callable[..., Any], dtype: object, op: str, n: int, device: object
    ) -> None:
        if not 4 <= n <= _CALL_VALUES:
            raise ValueError(f"probe needs from 4 to {_CALL_VALUES:,} terms; got {n:,}")
        self.fn, self.op, self.n, self._op = fn, op, n, PROBED[op]
        self.multiplies = self._op.operand_count == 2
        self.format = value_format(dtype, "dtype")
        self.in_numpy = isinstance(dtype, np.dtype | type)
        if not self.in_numpy:
            require_torch("probe, unless dtype is a numpy dtype,")
        elif device is not None:
            raise ValueError("device is for torch tensors, but dtype asks for numpy arrays")
        self.device = "cpu" if device is None else device
        self.rows = max(min(_ROWS, _CALL_VALUES // n), 1)
        self.out_dtype = array_format(self._call([{0: 1.0}]), "fn's result")

    @property
    def exponents(self) -> range:
        """Those e for which 1.5 * 2^e is a term that no sensible accumulator loses to its range."""
        factors = self._op.operand_count
        low, high = (-14, 15) if min(self.format.max, self.out_dtype.max) < 2**17 else (-40, 30)
        top = math.floor(math.log2(self.format.max / 1.5))
        return range(max(low, factors * self.format.min_exponent), min(high, factors * top) + 1)

    def sums(self, rows: Sequence[Row]) -> Array:
        """What the kernel makes of each row."""
        results = []
        for start in range(0, len(rows), self.rows):
            result = as_float64(self._call(rows[start : start + self.rows]))
            results.append(self._op.row_sums(result, self.n))
        return np.concatenate(results)[: len(rows)]

    def _call(self, rows: Sequence[Row]) -> Any:
        """Row r of the left factor meets column r of the right one, so rows are independent."""
        a, b = np.zeros((2, self.rows, self.n))
        for number, row in enumerate(rows):
            for position, term in row.items():
                a[number, position], b[number, position] = self._factors(term)
        operands, shape = self._op.called_on(self.op, [a, b][: self._op.operand_count])
        # CUDA's fp8 product takes its second operand by columns, as it lies now.
        order: Any = "K" if self.format.precision < bf16.precision else "C"
        arrays = [self._array(np.asarray(x, order=order)) for x in operands]
        needed = (
            f"for op {self.op!r} and inputs of shape {', '.join(str(x.shape) for x in operands)}, "
            f"fn must return an array of shape {shape}"
        )
        try:
            result = self.fn(*arrays)
        except (RuntimeError, TypeError) as error:
            raise ValueError(f"{needed}; it raised: {error}") from error
        if (found := getattr(result, "shape", None)) is None or tuple(found) != shape:
            raise ValueError(
                f"{needed}; got {f'{result!r:.60}' if found is None else tuple(found)}"
            )
        return result

    def _factors(self, term: float | tuple[float, float]) -> tuple[float, float]:
        if isinstance(term, tuple):
            return term
        half = 2.0 ** ((math.frexp(term)[1] - 1) // 2) if self.multiplies else 1.0
        return term / half, half

    def _array(self, values: Any) -> Any:
        fmt: Format = fp32 if self.format == tf32 else self.format
        if self.in_numpy:
            return values.astype(getattr(ml_dtypes, fmt.name, fmt.name))
        import torch

        if not hasattr(torch, fmt.name):
            raise ValueError(f"torch has no {fmt}: pass dtype=ml_dtypes.{fmt} to get numpy arrays")
        return torch.from_numpy(values).to(getattr(torch, fmt.name)).to(self.device)  # type: ignore[call-overload]
