"""Which Tolerance a pair of floats came from. For the pytest plugin, so nothing heavy loads."""

from collections import deque
from typing import Any
from weakref import WeakValueDictionary

# By the identity of the floats, which `**tol` passes on: an equal literal is not a Tolerance's.
alive: WeakValueDictionary[int, Any] = WeakValueDictionary()
# `f(**recommend(...))` drops its Tolerance before f runs, so during a test the plugin keeps one.
latest: deque[Any] = deque(maxlen=0)


def own(tol: Any, rtol: float) -> float:
    """A copy of rtol that leads back to `tol` for as long as that lives."""
    copy = float.fromhex(float(rtol).hex())
    alive[id(copy)] = tol
    latest.append(tol)
    return copy


def source(atol: object, rtol: object) -> Any:
    tol = alive.get(id(rtol))
    return tol if tol is not None and tol.rtol is rtol and tol.atol is atol else None
