"""Replacing a library's function once that library is imported, without importing it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any

# For each module, the name of a function and what makes its replacement.
Targets = Mapping[str, tuple[str, Callable[[Any], Any]]]


class Patches:
    """A finder on `sys.meta_path`, which lets the others find a module and then patches it.

    Importing torch here would slow a numpy suite, and preempt a conftest.py's settings.
    """

    def __init__(self, targets: Targets) -> None:
        self._targets = targets
        self._finding: set[str] = set()
        self._replaced: list[tuple[dict[str, Any], str, Any]] = []
        sys.meta_path.insert(0, self)
        for name in targets.keys() & sys.modules.keys():
            # Anything may hold the function by name already.
            self._patch(name, list(sys.modules))

    def undo(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)
        for namespace, name, original in self._replaced:
            namespace[name] = original

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if fullname not in self._targets or fullname in self._finding:
            return None
        self._finding.add(fullname)
        try:
            spec = find_spec(fullname)
        finally:
            self._finding.remove(fullname)
        if spec and spec.loader and fullname not in sys.modules:
            spec.loader = _ThenPatch(spec, self._patch)  # type: ignore[assignment]
            return spec
        return None

    def _patch(self, module: str, holders: list[str]) -> None:
        name, watched = self._targets[module]
        if (original := getattr(sys.modules[module], name, None)) is None:
            return
        replacement = watched(original)
        # pickle looks for a function in the module that defines it.
        for holder in (module, original.__module__, *holders):
            if type(found := sys.modules.get(holder)) is ModuleType or holder == module:
                namespace = vars(found)
                if namespace.get(name) is original:
                    namespace[name] = replacement
                    self._replaced.append((namespace, name, original))


class _ThenPatch:
    """Stands in for a loader until the module runs."""

    def __init__(self, spec: Any, patch: Callable[[str, list[str]], None]) -> None:
        self._spec, self._loader, self._patch = spec, spec.loader, patch

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader
        self._loader.exec_module(module)
        self._patch(self._spec.name, [])
