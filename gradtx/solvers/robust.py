"""SciPy's robust losses, as residuals whose squares they are."""

import dataclasses

import jax
import jax.numpy as jnp

from gradtx.arrays.numerics import norm
from gradtx.settings import Scalar

# Each loss over the square `z` that it replaces.
_SHARES = {
    "soft_l1": lambda z: 2 / (1 + jnp.sqrt(1 + z)),
    "huber": lambda z: jnp.where(z > 1, (2 * jnp.sqrt(z) - 1) / z, 1),
    "cauchy": lambda z: jnp.log1p(z) / z,
    "arctan": lambda z: jnp.arctan(z) / z,
}
LOSSES = "linear", *_SHARES


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Noise:
    """What a fit assumes about its residuals."""

    loss: str = "linear"
    scale: Scalar = 1.0
    is_known: bool = False  # Their variance is 1.

    def softened(self, residuals: jax.Array) -> jax.Array:
        if self.loss == "linear":
            return residuals
        squares = jnp.maximum((residuals / self.scale) ** 2, jnp.finfo(residuals.dtype).eps)
        return residuals * jnp.sqrt(_SHARES[self.loss](squares))

    def influence(self, residuals: jax.Array) -> jax.Array:
        """The loss's slope at each residual."""
        return jax.grad(lambda r: (self.softened(r) ** 2).sum() / 2)(residuals)

    def deviation(self, residuals: jax.Array, counted: jax.Array, rank: jax.Array) -> jax.Array:
        """The factor on the errors that unit noise would give, by Huber's formula."""
        if self.is_known and self.loss == "linear":
            return jnp.ones((), residuals.dtype)
        if self.is_known:
            quantiles = (jnp.arange(1000, dtype=residuals.dtype) + 0.5) / 1000
            residuals, counted, rank = jax.scipy.special.ndtri(quantiles), quantiles > 0, 0 * rank
        slopes, bends = jax.jvp(self.influence, [residuals], [jnp.ones_like(residuals)])
        count, rank = counted.sum(dtype=slopes.dtype), rank.astype(slopes.dtype)
        bend = bends.mean(where=counted)
        correction = 1 + rank / count * bends.var(where=counted) / bend**2
        deviation = correction * norm([slopes]) / jnp.sqrt(count - rank) / bend
        return jnp.where((count > rank) & (bend > 0), deviation, jnp.inf)
