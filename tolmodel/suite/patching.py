"""Replacing a library's functions once that library is imported, without importing it."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Callable, Iterable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_INHERITED = object()


class Patches:
    """A finder on `sys.meta_path`, which lets the others find a module and then patches it.

    Importing torch here would slow a numpy suite, and preempt a conftest.py's settings.
    """

    def __init__(self) -> None:
        self._waiting: dict[str, list[Callable[[], None]]] = defaultdict(list)
        self._finding: set[str] = set()
        self._replaced: list[tuple[Any, str, Any]] = []
        sys.meta_path.insert(0, self)

    def undo(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)
        for owner, name, original in reversed(self._replaced):
            if original is not _INHERITED:
                setattr(owner, name, original)
            elif name in vars(owner):
                delattr(owner, name)

    def set(self, owner: Any, name: str, value: Any) -> None:
        """An attribute of a module or a class, until `undo`."""
        self._replaced.append((owner, name, vars(owner).get(name, _INHERITED)))
        setattr(owner, name, value)

    def after_import(self, module: str, action: Callable[[], None]) -> None:
        self._waiting[module].append(action)

    def wrap(self, module: str, path: str, watched: Callable[[Any], Any]) -> None:
        """Replace a function, or a "Class.method", with what `watched` makes of it."""
        if module in sys.modules:
            # Anything may hold the function by name already.
            self._wrap(module, path, watched, list(sys.modules))
        else:
            self.after_import(module, lambda: self._wrap(module, path, watched, ()))

    def _wrap(
        self, module: str, path: str, watched: Callable[[Any], Any], holders: Iterable[str]
    ) -> None:
        cls, _, name = path.rpartition(".")
        owner = getattr(sys.modules[module], cls, None) if cls else sys.modules[module]
        if (original := getattr(owner, name, None)) is None:
            return
        self.set(owner, name, replacement := watched(original))
        # pickle looks for a function in the module that defines it.
        for holder in () if cls else (original.__module__, *holders):
            found = sys.modules.get(holder)
            if type(found) is ModuleType and vars(found).get(name) is original:
                self.set(found, name, replacement)

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if fullname not in self._waiting or fullname in self._finding or fullname in sys.modules:
            return None
        self._finding.add(fullname)
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            spec = next(filter(None, (x.find_spec(fullname, path, target) for x in finders)), None)
        finally:
            self._finding.remove(fullname)
        if spec and spec.loader:
            spec.loader = _ThenPatch(spec, self._waiting[fullname])  # type: ignore[assignment]
        return spec


class _ThenPatch:
    """Stands in for a loader until the module runs."""

    def __init__(self, spec: Any, actions: list[Callable[[], None]]) -> None:
        self._spec, self._loader, self._actions = spec, spec.loader, actions

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader
        self._loader.exec_module(module)
        for action in self._actions:
            action()
