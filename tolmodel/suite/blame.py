"""Whose line a comparison is, and whether it is an assertion at all."""

from __future__ import annotations

import linecache
from pathlib import Path
from types import CodeType, FrameType

# Their own calls of allclose and the like are logic, whatever their modules are called.
_LIBRARIES = ("torch", "numpy", "jax", "tolmodel", "_pytest", "pluggy", "unittest")


class Blame:
    def __init__(self, root: Path) -> None:
        self._root = root
        # The files that hold tests, and the code of the helpers named in the configuration.
        self.test_files: set[str] = set()
        self.helpers: set[CodeType] = set()
        self._asserting: dict[tuple[str, int], bool] = {}

    def frame(self, caller: FrameType) -> FrameType:
        """The innermost frame in a test's file; failing that, the innermost of no library."""
        frame: FrameType | None = caller
        outside = None
        while frame:
            if not self._hidden(frame):
                if frame.f_code.co_filename in self.test_files:
                    return frame
                if outside is None and package(frame) not in _LIBRARIES:
                    outside = frame
            frame = frame.f_back
        return outside or caller

    def _hidden(self, frame: FrameType) -> bool:
        """Whether it is a named helper's, or asks pytest to blame its caller."""
        code = frame.f_code
        return (
            "__tracebackhide__" in code.co_varnames
            or "__tracebackhide__" in frame.f_globals
            or (bool(self.helpers) and code in self.helpers)
        )

    def asserts(self, caller: FrameType) -> bool:
        """Whether the caller of `allclose` or the like is testing, not the code under test."""
        place = caller.f_code.co_filename, caller.f_lineno
        if place[0] in self.test_files:
            return True
        if place not in self._asserting:
            self._asserting[place] = package(caller) not in _LIBRARIES and (
                self._hidden(caller) or self._reads_as_test(caller)
            )
        return self._asserting[place]

    def _reads_as_test(self, caller: FrameType) -> bool:
        code = caller.f_code
        if "test" in str(caller.f_globals.get("__name__")) or "assert" in code.co_name:
            return True
        path = Path(code.co_filename)
        if {"site-packages", "dist-packages"} & set(path.parts):
            return False
        inside = path.relative_to(self._root) if path.is_relative_to(self._root) else path.name
        return "test" in str(inside) or "assert" in linecache.getline(str(path), caller.f_lineno)


def package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]
