"""Stand-ins for the libraries' assertions: each calls the real one, then reports the call."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any, NamedTuple

from tolmodel import _issued
from tolmodel.suite.patching import Patches


class Call(NamedTuple):
    """One comparison. atol and rtol are None where torch picks them from the dtypes."""

    actual: Any
    expected: Any
    atol: float | None
    rtol: float | None
    default: bool
    flake_rate: float | None = None  # Where the pair is a Tolerance's.
    itemwise: bool = False  # Whether sequences and mappings hold separate comparisons.


def _stated(actual: Any, expected: Any, atol: Any, rtol: Any, default: bool) -> Call:
    tol = _issued.source(atol, rtol) if _issued.alive else None
    return Call(actual, expected, atol, rtol, default, None if tol is None else tol.flake_rate)


# Each reader has the signature of the function whose arguments it reads.
def _torch_close(
    actual: Any, expected: Any, *, rtol: Any = None, atol: Any = None, **_: Any
) -> Call:
    return _stated(actual, expected, atol, rtol, rtol is None)._replace(itemwise=True)


def _torch_allclose(
    input: Any, other: Any, rtol: Any = 1e-5, atol: Any = 1e-8, *_: Any, **__: Any
) -> Call:
    return _stated(input, other, atol, rtol, (atol, rtol) == (1e-8, 1e-5))


def _numpy_allclose(
    actual: Any, desired: Any, rtol: Any = 1e-7, atol: Any = 0, *_: Any, **__: Any
) -> Call:
    return _stated(actual, desired, atol, rtol, (atol, rtol) == (0, 1e-7))


def _tolmodel_close(actual: Any, expected: Any, tol: Any, *_: Any, **__: Any) -> Call:
    return Call(actual, expected, tol.atol, tol.rtol, False, tol.flake_rate)


# Takes the function's name, the user's frame, the call and whether it passed.
Listener = Callable[[str, FrameType, Call, bool], None]


class Watcher:
    def __init__(self, listener: Listener) -> None:
        self._listener: Listener | None = listener
        raising = functools.partial(functools.partial, self._raising)
        self._patches = Patches(
            {
                "numpy.testing": (
                    "assert_allclose",
                    raising("numpy.testing.assert_allclose", _numpy_allclose),
                ),
                "torch.testing": (
                    "assert_close",
                    raising("torch.testing.assert_close", _torch_close),
                ),
                "tolmodel.checks.assertion": (
                    "check",
                    raising("tolmodel.assert_close", _tolmodel_close),
                ),
                "torch": ("allclose", functools.partial(_Allclose, self)),
            }
        )

    def stop(self) -> None:
        self._listener = None
        self._patches.undo()

    def _raising(self, name: str, read: Callable[..., Call], original: Any) -> Any:
        @functools.wraps(original)
        def watched(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            try:
                result = original(*args, **kwargs)
            except AssertionError:
                self.report(name, read, args, kwargs, passed=False)
                raise
            self.report(name, read, args, kwargs, passed=True)
            return result

        return watched

    def report(
        self, name: str, read: Callable[..., Call], args: Any, kwargs: Any, passed: bool
    ) -> None:
        if self._listener is None:
            return
        # Nothing that goes wrong in watching may change a test's outcome.
        with suppress(Exception):
            frame = sys._getframe(2)
            if name == "torch.allclose" and _module(frame).startswith("torch."):
                return  # torch's own logic, not an assertion.
            while frame.f_back and _is_helper(frame):
                frame = frame.f_back
            self._listener(name, frame, read(*args, **kwargs), passed)


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _is_helper(frame: FrameType) -> bool:
    """Whether the frame is a library's, or one that asks pytest to blame its caller."""
    return (
        "__tracebackhide__" in frame.f_code.co_varnames
        or "__tracebackhide__" in frame.f_globals
        or _module(frame).startswith(("tolmodel.", "torch.testing.", "numpy.testing._private."))
    )


class _Allclose:
    """torch.allclose. It equals the real one, by which `__torch_function__` tables know it."""

    def __init__(self, watcher: Watcher, original: Any) -> None:
        functools.update_wrapper(self, original)
        self._watcher, self._original, self._torch = watcher, original, sys.modules["torch"]
        # TorchScript knows its builtins by identity.
        self._torch.jit._builtins._register_builtin(self, "aten::allclose")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        result = self._original(*args, **kwargs)
        if not self._torch.compiler.is_compiling() and isinstance(result, bool):
            self._watcher.report("torch.allclose", _torch_allclose, args, kwargs, result)
        return result

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._original

    def __hash__(self) -> int:
        return hash(self._original)

    def __repr__(self) -> str:
        return repr(self._original)

    def __reduce__(self) -> str:
        return "allclose"
