"""A project's own assertion helpers, named in the pytest configuration."""

from __future__ import annotations

import functools
import inspect
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from types import FunctionType, ModuleType
from typing import Any

import pytest

from tolmodel.suite.comparisons import Call, stated
from tolmodel.suite.watching import Watcher, compiling

# The parameters that play each part, unless the configuration names one.
_LIMITS = {"atol": ("atol", "abs_tol", "abs"), "rtol": ("rtol", "rel_tol", "rel")}
_PARTS = ("actual", "expected", *_LIMITS)


class Helper:
    """From a line such as `tests.utils.close`, or `close actual=out expected=ref atol=eps`."""

    def __init__(self, line: str, watcher: Watcher) -> None:
        name, *options = line.split()
        self.name, self._watcher, self.found = re.sub(":+", ".", name), watcher, False
        self._parts = {part: word for part, _, word in (x.partition("=") for x in options)}
        words = [*self.name.split("."), *self._parts.values()]
        if not all(map(str.isidentifier, words)) or self._parts.keys() - _PARTS:
            raise pytest.UsageError(
                f"tolmodel_helpers: cannot read {line!r}. Write module.function, and optionally "
                f"the names of its parameters: {' '.join(f'{part}=NAME' for part in _PARTS)}"
            )
        self._stand_ins: dict[Any, Any] = {}
        # For a module that only a test's body imports.
        for length in (1, 2):
            watcher.patches.after_import(self.name.rsplit(".", length)[0], self.install)

    def install(self, test_modules: Iterable[Any] = ()) -> None:
        """A test module's name depends on pytest's import mode, so names match by their ends."""
        *_, outer, name = "", *self.name.split(".")
        modules = [x for x in list(sys.modules.values()) if type(x) is ModuleType]
        classes = [x for module in modules if type(x := vars(module).get(outer)) is not ModuleType]
        for owner in (*modules, *(x for x in classes if isinstance(x, type))):
            self._replace(owner, name)
        # `from utils import close as check`
        for module in test_modules:
            for alias, value in list(vars(module).items()):
                if type(value) is FunctionType and value in self._stand_ins:
                    self._replace(module, alias)

    def _replace(self, owner: Any, name: str) -> None:
        held: Any = vars(owner).get(name)
        kind = type(held) if type(held) in (staticmethod, classmethod) else None
        original = held.__func__ if kind else held
        if type(original) is not FunctionType or original in self._stand_ins.values():
            return
        homes = (original.__module__, getattr(owner, "__module__", owner.__name__))
        full = [f".{home}.{original.__qualname__}" for home in homes]
        if not any(x.endswith(f".{self.name}") or f".{self.name}".endswith(x) for x in full):
            return
        if original not in self._stand_ins:
            self._stand_ins[original] = self._stand_in(original)
        stand_in, self.found = self._stand_ins[original], True
        self._watcher.patches.set(owner, name, kind(stand_in) if kind else stand_in)

    def _stand_in(self, original: Any) -> Any:
        watcher, signature = self._watcher, inspect.signature(original)
        if unknown := [word for word in self._parts.values() if word not in signature.parameters]:
            raise pytest.UsageError(f"tolmodel_helpers: {self.name} has no parameter {unknown[0]}")
        watcher.blame.helpers |= {original.__code__, inspect.unwrap(original).__code__}

        @functools.wraps(original)
        def watched(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            if compiling() or watcher.thread.comparing:
                return original(*args, **kwargs)
            before, passed = watcher.thread.reports, None
            try:
                result = original(*args, **kwargs)
                passed = result is not False
                return result
            except (AssertionError, pytest.fail.Exception):
                passed = False
                raise
            finally:
                # What it has asked of a library is its true rule, and has been reported.
                if passed is not None and watcher.thread.reports == before:
                    with suppress(Exception):
                        call = self._read(signature.bind(*args, **kwargs))
                        watcher.report(self.name, sys._getframe(1), call, passed)

        return watched

    def _read(self, bound: inspect.BoundArguments) -> Call:
        bound.apply_defaults()
        given = {name: x for name, x in bound.arguments.items() if name not in ("self", "cls")}
        given |= bound.kwargs
        named = {part: given[word] for part, word in self._parts.items()}
        actual, expected = map(named.get, _PARTS[:2], [*given.values(), None, None])
        atol, rtol = (
            named.get(part, next((given[word] for word in words if word in given), None))
            for part, words in _LIMITS.items()
        )
        if atol is rtol is None:
            return Call(actual, expected, rule="unknown")
        return stated(actual, expected, atol or 0.0, rtol or 0.0, False)._replace(itemwise=True)
