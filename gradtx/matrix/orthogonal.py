"""Muon's orthogonalization."""

from typing import ClassVar

import jax
import jax.numpy as jnp

from gradtx.arrays.numerics import binade, sqrt, squared
from gradtx.arrays.placement import device_count, shard, with_auto_axes
from gradtx.core.rule import Buffers, Context, Kind, Rule
from gradtx.core.transformation import recipe
from gradtx.first_order.scaling import CANCELS_RATE
from gradtx.linalg.vectors import nonzero
from gradtx.matrix.factors import adjoint, peaks
from gradtx.matrix.views import Choices, groups_of
from gradtx.settings import Count, Leaves, NonNegative, Scalar

# Jordan's quintic. It lifts small singular values quickly, and leaves all within 0.3 of 1.
_A, _B, _C = 3.4445, -4.7750, 2.0315
_BATCH = 2**19  # Entries. More would leave the cache between two products.


@jax.jit(static_argnums=1)
def _newton_schulz(x: jax.Array, steps: int) -> jax.Array:
    count, spare = len(x), -len(x) % device_count(x)
    # Zeros for a few idle devices cost less than splitting every matrix over all of them.
    x = shard(jnp.pad(x, ((0, spare), (0, 0), (0, 0))), x) if spare <= count else x
    x = x * binade(peaks(x))[1]
    x = x / nonzero(sqrt(squared(x).sum(axis=(1, 2), keepdims=True)))

    def iterate(_: jax.Array, x: jax.Array) -> jax.Array:
        # The iteration corrects its own errors, so an accelerator's default precision is enough.
        gram = x @ adjoint(x)
        return _A * x + (_B * gram + _C * gram @ gram) @ x

    return jax.lax.fori_loop(0, steps, iterate, x)[:count]


class Orthogonalize(Rule):
    steps: int
    rms: Scalar
    choices: Choices

    takes: ClassVar[Kind] = "direction"
    misplaced = CANCELS_RATE

    def update(self, inputs: Leaves, buffers: Buffers, context: Context) -> tuple[Leaves, Buffers]:
        def orthogonal(leaves: Leaves) -> tuple[Leaves]:
            for alike in groups_of(context.layout, self.choices, whole=True).values():
                size = self.rms * max(alike.shape[1:]) ** 0.5
                for group in alike.in_batches(_BATCH, device_count(leaves[alike.members[0][0]])):
                    group.scatter(size * _newton_schulz(group.gather(leaves), self.steps), leaves)
            return (leaves,)

        return with_auto_axes(orthogonal, list(inputs))[0], {}


@recipe
def orthogonalize(steps: Count = 5, rms: NonNegative = 0.2, *, matrices: Choices = True) -> Rule:
    """Bring each matrix's singular values near one another, by Newton-Schulz steps. No state.

    The result's entries have a root mean square of about `rms`, as AdamW's steps do. Other leaves
    pass unchanged. `matrices` is as in `on_matrices`.

    >>> tx = gradtx.chain(gradtx.scale_by_ema(0.95), gradtx.orthogonalize())
    """
    return Orthogonalize(steps, rms, matrices)
