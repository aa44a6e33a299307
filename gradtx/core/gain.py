"""The step size that a chain has in effect, entry by entry."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp

from gradtx.arrays.dtypes import real
from gradtx.core.leaves import map_leaves
from gradtx.settings import Leaves, Scalar


class Gain(NamedTuple):
    """The factor by which some stages multiply a gradient that stays constant.

    A proximal step is right only if it weighs its penalty by the same factor.

    Attributes:
        factors: for each leaf a scalar, or an array that broadcasts to it.
        has_rate: they include a learning rate.
        varies: they may change from step to step.
        adaptive: they differ between entries.
    """

    factors: Leaves
    has_rate: bool = False
    varies: bool = False
    adaptive: bool = False

    @classmethod
    def uniform(cls, factor: Scalar, like: Leaves) -> "Gain":
        return cls([jnp.asarray(factor, real(x.dtype)) for x in like])

    def times(self, factor: Scalar, **changes: bool) -> "Gain":
        """After a stage that multiplies the whole tree by one `factor`."""
        return self._replace(factors=map_leaves(jnp.multiply, [self.factors], [factor]), **changes)

    def adapted(self, fn: Callable, *others: Leaves) -> "Gain":
        """After a stage that turns each leaf's factor into `fn(factor, *others)`."""
        return Gain(map_leaves(fn, (self.factors, *others)), self.has_rate, True, True)
