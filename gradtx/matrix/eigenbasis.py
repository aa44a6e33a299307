"""Runs any transformation in the eigenbasis of each matrix's Kronecker factors."""

from functools import partial
from typing import Annotated

import jax
import jax.numpy as jnp

from gradtx.arrays.numerics import nonzero, sqrt, squared
from gradtx.arrays.placement import shard, with_auto_axes
from gradtx.core.buffers import Buffer
from gradtx.core.rule import Buffers, Context, Rule
from gradtx.core.transformation import Stage, recipe, rule_of
from gradtx.linalg.vectors import matmul
from gradtx.matrix.batches import Group
from gradtx.matrix.blocks import if_due
from gradtx.matrix.factors import Factored, map_by_size, observe
from gradtx.matrix.products import Sides, adjoint, diagonal, if_finite, peaks, transform
from gradtx.matrix.views import Choices
from gradtx.settings import (
    Count,
    Decay,
    Fraction,
    Interval,
    Leaves,
    Scalar,
    Setting,
    complement,
    is_zero,
)


def _whitening(moments: Sides, damping: Scalar) -> Sides:
    """The inverse eigenvalues of each side, relative to their mean."""
    values = {side: diagonal(moment) for side, moment in moments.items()}
    inverses = {
        side: 1 / (abs(x) / nonzero(x.mean(-1, keepdims=True)) + damping)
        for side, x in values.items()
    }
    return {
        side: x / jnp.where(values[side].any(-1, keepdims=True), 1, x)
        for side, x in inverses.items()
    }


def _improve(moment: jax.Array, basis: jax.Array) -> jax.Array:
    """One step of orthogonal iteration. `moment` is given in `basis`."""
    values = diagonal(moment)
    # The ridge leaves directions that no gradient has touched where they are.
    ridge = 8 * jnp.finfo(values.dtype).eps * jnp.eye(values.shape[-1], dtype=values.dtype)
    image = matmul(basis, moment / nonzero(peaks(values[:, None])) + ridge)
    order = jnp.argsort(-values, axis=-1)[:, None, :]
    q, r = jnp.linalg.qr(jnp.take_along_axis(image, order, axis=-1))
    signs = jnp.where(diagonal(r) < 0, -1, 1)[:, None, :]
    return if_finite(jnp.where(jnp.isfinite(r), q * signs, jnp.nan), basis)


def _turned(moment: jax.Array, basis: jax.Array) -> tuple[jax.Array, ...]:
    """A better basis, the moment in it, and the turn that leads there."""
    better = _improve(moment, basis)
    turn = matmul(adjoint(basis), better)
    return better, transform(moment, {"left": turn, "right": turn}), turn


def _carry_over(buffer: jax.Array, turn: Sides, magnitude: bool) -> jax.Array:
    if not magnitude:
        return transform(buffer, turn)
    # Squares mix as the variances of independent entries do.
    unit = nonzero(peaks(buffer))
    return unit * sqrt(transform(squared(buffer / unit), jax.tree.map(squared, turn)))


def _turns(buffer: object) -> bool:
    return isinstance(buffer, Buffer) and buffer.kind != "exact" and buffer.axes is None


class Eigenbasis(Factored):
    inner: Rule
    weight: Setting
    damping: Scalar | None
    flat_boost: Setting

    name, derived = "eigenbases", "bases"
    prefix = "rotated_"

    def update(self, inputs: Leaves, buffers: Buffers, context: Context) -> tuple[Leaves, Buffers]:
        groups, factors = self.factors(inputs, buffers, context.layout)
        due, wait = self.clock(buffers, context)
        rotated, factors = with_auto_axes(partial(self._rotate, groups), list(inputs), factors)
        inner = buffers["inner"].run(rotated, context)
        turning = [slot for slot in inner.slots() if _turns(slot.buffer)]
        magnitudes = {slot.key: slot.buffer.kind == "magnitude" for slot in turning}

        def finish(outputs: Leaves, factors: dict, stored: dict, due: jax.Array) -> tuple:
            for name, group in groups.items():
                back = jax.tree.map(adjoint, factors[name]["bases"])
                blocks = self._boosted(group.gather(outputs), factors[name]["moments"])
                group.scatter(transform(blocks, back), outputs)
            refresh = lambda state: _refresh(groups, magnitudes, *state)
            factors, stored = if_due(refresh, due, (factors, stored))
            return outputs, factors, stored, due

        stored = {slot.key: slot.read(context.layout) for slot in turning}
        outputs, factors, stored, _ = with_auto_axes(
            finish, list(inner.outputs), factors, stored, due
        )
        inner = inner.rewritten(stored, context)
        factors = self.stored(factors, groups, buffers, context.layout)
        return outputs, {self.name: factors, "refresh_in": wait, "inner": inner}

    def _boosted(self, blocks: jax.Array, moments: Sides) -> jax.Array:
        """Longer steps where the factors are below their mean, and shorter where above."""
        inverses = {} if self.damping is None else _whitening(moments, self.damping)
        for side, inverse in inverses.items():
            boost = (inverse**self.flat_boost).astype(inverse.dtype)
            blocks *= boost[:, :, None] if side == "left" else boost[:, None, :]
        return blocks

    def _rotate(self, groups: dict[str, Group], updates: Leaves, factors: dict) -> tuple:
        observed = {}
        for name, group in groups.items():
            # The averages live in the basis too. Their diagonals are then the eigenvalues.
            rotated = transform(group.gather(updates), factors[name]["bases"])
            rotated = shard(rotated, rotated)  # Or it takes the layout of its way back.
            weights = (
                None if self.damping is None else _whitening(factors[name]["moments"], self.damping)
            )
            observed[name] = observe(factors[name], rotated, self.weight, weights)
            group.scatter(rotated, updates)
        return updates, observed


def _refresh(groups: dict[str, Group], magnitudes: dict, factors: dict, buffers: dict) -> tuple:
    """Improve the bases, and move all that is stored in them along."""
    factors, buffers = dict(factors), {k: list(leaves) for k, leaves in buffers.items()}
    parts = ({k: x[part] for k, x in factors.items()} for part in ("moments", "bases"))
    for name, sides in map_by_size(_turned, *parts).items():
        bases, moments, turn = ({k: x[i] for k, x in sides.items()} for i in range(3))
        factors[name] = factors[name] | {"bases": bases, "moments": moments}
        for k, leaves in buffers.items():
            groups[name].scatter(
                _carry_over(groups[name].gather(leaves), turn, magnitudes[k]), leaves
            )
    return factors, buffers


@recipe
def in_eigenbasis(
    inner: Stage,
    decay: Decay = 0.95,
    *,
    every: Count = 40,
    damping: Annotated[Scalar | None, Interval(0, brackets="()", optional=True)] = 0.1,
    flat_boost: Fraction = 0.0,
    matrices: Choices = True,
) -> Rule:
    """Rotate each matrix into the eigenbasis of its factors, apply `inner`, and rotate back.

    Other leaves reach `inner` as they are. When the basis changes, the means and magnitudes that
    `inner` keeps move with it. State: two m × m and two n × n matrices for each m × n block.

    Args:
        inner: an elementwise transformation of the gradient. Weight decay belongs outside.
        decay: of the factors' moving averages.
        every: the most steps between two QR updates of the basis. Early ones come sooner.
        damping: each factor averages the gradient whitened by the other, as in KL-Shampoo, with
            this added to the eigenvalues over their mean. `None` gives Shampoo's plain factors.
        flat_boost: weigh each direction of the output by this power of the inverse of that
            sum, which moves the step toward Newton's.
        matrices: as in `on_matrices`.

    >>> signum = gradtx.chain(gradtx.scale_by_ema(), gradtx.scale_by_sign())
    >>> rotated_signum = gradtx.in_eigenbasis(signum)
    """
    if damping is None and not is_zero(flat_boost):
        raise ValueError("flat_boost needs a damping in (0, inf), not None")
    return Eigenbasis(every, matrices, rule_of(inner), complement(decay), damping, flat_boost)
