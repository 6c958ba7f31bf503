"""Which kernels fit the description of an op that holds a sum."""

import math
from abc import abstractmethod

from tolmodel.describe.orders import Blocked, Order
from tolmodel.empirical.family import Family, Runner


class Ordered(Family):
    """An op whose kernels differ in their order of addition."""

    @property
    @abstractmethod
    def length(self) -> int:
        """The most terms in one sum."""

    @abstractmethod
    def real_kernels(self) -> list[Runner]: ...

    @abstractmethod
    def emulated(self) -> Runner: ...

    def kernels(self) -> list[Runner]:
        real = self.real_kernels()
        if real and self.kernel.torch_allowance:
            return real
        if self.kernel.order != "any":
            return [self.emulated()]
        orders: list[Order] = ["sequential", "tree", Blocked(math.isqrt(self.length) + 1)]
        return real + [self.with_kernel(order=order).emulated() for order in orders]
