"""Muon's orthogonalization."""

import functools
import math
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from gradtx.arrays.numerics import binade, nonzero, sqrt, squared
from gradtx.arrays.placement import device_count, shard, with_auto_axes
from gradtx.core.leaves import Layout, map_leaves
from gradtx.core.rule import Buffers, Context, Declared, Kind, Rule
from gradtx.core.transformation import Stage, recipe, rule_of
from gradtx.first_order.scaling import CANCELS_RATE
from gradtx.matrix.batches import groups_of
from gradtx.matrix.products import adjoint, coarse_matmul, peaks
from gradtx.matrix.views import Axes, Choices, Side, matrix_axes, report
from gradtx.settings import Count, Leaves, NonNegative, Scalar, Setting

_BATCH = 2**19  # Entries. More would leave the cache between two products.
_POWERS = np.array([1, 3, 5])


def _nearest_to_one(low: float, high: float) -> np.ndarray:
    """The odd quintic that strays least from 1 on an interval, by Remez's exchange."""
    points = np.linspace(low, high, 4)
    for _ in range(8):
        system = np.column_stack([points[:, None] ** _POWERS, [1, -1, 1, -1]])
        quintic = np.linalg.solve(system, np.ones(4))[:3]
        points[1:3] = np.sqrt(np.sort(np.roots((_POWERS * quintic)[::-1])))
    return quintic


@functools.cache
def polar_express(steps: int) -> np.ndarray:
    """The quintics of Amsel, Persson, Musco and Gower (2025), one in each row.

    Each is the best for the singular values that the ones before it leave. A step can lift small
    values about fourfold, so fewer steps give up on the smallest and treat the others as well.
    """
    low, high, quintics = max(4.0**-steps, 1e-3), 1.0, []
    for _ in range(steps):
        high *= 1.02  # Room for rounding to bfloat16.
        # Aiming at smaller values would send a middling one so near zero that its sign is lost.
        quintic = _nearest_to_one(max(low, high / 40), high)
        ends = np.array([[low], [high]]) ** _POWERS @ quintic
        quintics.append(quintic / ends.mean())
        low, high = ends / ends.mean()
    return np.array(quintics)


@jax.jit(static_argnums=1)
def _newton_schulz(x: jax.Array, steps: int) -> jax.Array:
    count, spare = len(x), -len(x) % device_count(x)
    # Zeros for a few idle devices cost less than splitting every matrix over all of them.
    x = shard(jnp.pad(x, ((0, spare), (0, 0), (0, 0))), x) if spare <= count else x

    def iterate(x: jax.Array, step: tuple) -> tuple[jax.Array, None]:
        (a, b, c), is_first = step
        gram = coarse_matmul(x, adjoint(x))
        # The Gram matrix's norm bounds the singular values more tightly than that of `x` does.
        norm = nonzero(sqrt(squared(gram).sum(axis=(1, 2), keepdims=True)))
        bound = jnp.where(is_first, norm, 1)
        gram = gram / bound
        polynomial = b * gram + c * coarse_matmul(gram, gram)
        return (a * x + coarse_matmul(polynomial, x)) / sqrt(bound), None

    quintics = polar_express(steps).astype(x.real.dtype)
    x = x * binade(peaks(x))[1]
    return jax.lax.scan(iterate, x, (quintics, np.arange(steps) == 0))[0][:count]


class Orthogonalize(Rule):
    steps: int
    rms: Scalar
    choices: Choices

    takes: ClassVar[Kind] = "direction"
    misplaced = CANCELS_RATE

    def buffers(self, layout: Layout) -> Declared:
        report(layout, self.choices, Side.uncut)
        return {}

    def update(self, inputs: Leaves, buffers: Buffers, context: Context) -> tuple[Leaves, Buffers]:
        def orthogonal(leaves: Leaves) -> tuple[Leaves]:
            for alike in groups_of(context.layout, self.choices, Side.uncut).values():
                size = self.rms * max(alike.shape[1:]) ** 0.5
                for group in alike.in_batches(_BATCH, device_count(leaves[alike.members[0][0]])):
                    group.scatter(size * _newton_schulz(group.gather(leaves), self.steps), leaves)
            return (leaves,)

        return with_auto_axes(orthogonal, list(inputs))[0], {}


class Fading(Rule):
    """Shortens a `direction`, made from `momentum`, where the gradient or the momentum has died.

    The momentum's own size cannot show that, because the direction does not depend on it.
    """

    momentum: Rule
    direction: Rule
    eps: Setting
    choices: Choices

    def update(self, inputs: Leaves, buffers: Buffers, context: Context) -> tuple[Leaves, Buffers]:
        def fade(x: jax.Array, m: jax.Array, g: jax.Array, axes: Axes, eps: Scalar) -> jax.Array:
            matrix = axes.inputs + axes.outputs
            entries = math.prod(x.shape[axis] for axis in matrix)
            size = lambda x: (abs(x) / entries).sum(matrix, keepdims=True)
            return x * (jnp.minimum(size(m), 4 * size(g)) / nonzero(size(m) + eps))

        momentum = buffers["momentum"].run(inputs, context)
        direction = buffers["direction"].run(momentum.outputs, context.after(momentum))
        axes = matrix_axes(context.layout, self.choices)
        outputs = map_leaves(fade, (direction.outputs, momentum.outputs, inputs, axes), [self.eps])
        return outputs, {"momentum": momentum, "direction": direction}


@recipe
def fading(momentum: Stage, direction: Stage, eps: NonNegative, *, matrices: Choices) -> Rule:
    return Fading(rule_of(momentum), rule_of(direction), eps, matrices)


@recipe
def orthogonalize(steps: Count = 5, rms: NonNegative = 0.2, *, matrices: Choices = True) -> Rule:
    """Bring each matrix's singular values near one another, by Polar Express steps. No state.

    The result's entries have a root mean square of about `rms`, as AdamW's steps do. Other leaves
    pass unchanged. `matrices` is as in `on_matrices`.

    >>> tx = gradtx.chain(gradtx.scale_by_ema(0.95), gradtx.orthogonalize())
    """
    return Orthogonalize(steps, rms, matrices)
