"""Stages that turn a step on the loss into a step on the loss plus a penalty."""

from typing import Annotated

import jax
import jax.numpy as jnp

from gradtx.arrays.dtypes import cast
from gradtx.arrays.numerics import combine
from gradtx.core.gain import Gain
from gradtx.core.leaves import Layout, map_leaves
from gradtx.core.rule import Buffers, Context, Part, Rule
from gradtx.core.transformation import Transformation, recipe
from gradtx.second_order.objective import problem_of
from gradtx.settings import Interval, Leaves, Mask, Rate, Scalar, Scheduled, Setting

type StepSize = Annotated[Scheduled | None, Interval(0, schedule=True, optional=True)]


def check_seen(context: Context) -> None:
    if problem_of(context).loss_alone:
        raise ValueError(
            "minimize cannot see a penalty inside an Optax wrapper, and would leave it out: "
            "join the stages with gradtx.chain"
        )


class Proximal(Rule):
    """A penalty `g`, and its map from `z` to the `x` of least `g(x) + |x - z|² / (2 size)`."""

    step_size: Setting

    makes_step = True
    rate_factor = 1.0

    def value(self, x: Leaves, layout: Layout) -> Scalar:
        raise NotImplementedError

    def shrink(self, z: Leaves, gain: Gain, layout: Layout) -> tuple[Leaves, Gain]:
        """The map at step sizes `gain`, and the step sizes for a penalty that follows."""
        raise NotImplementedError

    def check_follows(self, earlier: "Proximal") -> None:
        """Two maps in a row are the map of their penalties' sum only in a few known cases."""
        raise ValueError(
            "these proximal stages do not add up: only prox_l1 or prox_elastic_net can be "
            "followed by another, which must be prox_group_lasso, a projection on a box, or bounds"
        )

    def update(self, inputs: Leaves, buffers: Buffers, context: Context) -> tuple[Leaves, Buffers]:
        check_seen(context)
        points = context.unrounded_params
        landing = map_leaves(jnp.add, (points, inputs))
        shrunk = self.shrink(landing, self._gain_before(inputs, context), context.layout)[0]
        return map_leaves(_step_to, (shrunk, points, landing, inputs)), {}

    def gain(self, gain: Gain, done: Part) -> Gain:
        return self.shrink(done.inputs, gain, done.layout)[1]

    def _gain_before(self, inputs: Leaves, context: Context) -> Gain:
        gain = Gain.uniform(1.0 if self.step_size is None else self.step_size, inputs)
        for part in context.earlier:
            for rule in part.rule.walk():
                if isinstance(rule, Proximal):
                    self.check_follows(rule)
            if self.step_size is None or isinstance(part.rule, Proximal):
                gain = part.gain(gain)
        if self.step_size is None and not gain.has_rate:
            raise ValueError(
                "a proximal stage must follow the learning rate in a gradtx chain, as in "
                "gradtx.chain(gradtx.sgd(0.1), gradtx.prox_l1(0.01)), or be given step_size. "
                "As a solver, use gradtx.proximal_gradient(stage)"
            )
        return gain


def _step_to(goal: jax.Array, point: jax.Array, landing: jax.Array, old: jax.Array) -> jax.Array:
    step = cast(goal, point.dtype) - point
    if not jnp.iscomplexobj(step):  # Rounding must not carry it past a bound.
        inward = jnp.sign(goal - landing)
        is_beyond = jnp.sign(point + step - goal) * inward < 0
        step += jnp.where(is_beyond, inward * abs(step) * jnp.finfo(step.dtype).eps, 0)
    # An entry that was left alone keeps its step, however small. A bad one stays visible.
    return jnp.where((goal == landing) & (goal != 0) | ~jnp.isfinite(old), old, step)


def leaf_strengths(strength: Scalar, mask: Mask, x: Leaves, layout: Layout) -> Leaves:
    layout.check_broadcast("the penalty's strength", strength)
    masks = layout.broadcast(True if mask is None else mask, "mask")
    return map_leaves(lambda _, chosen, s: jnp.where(chosen, s, 0), (x, masks), [strength])


class ElasticNet(Proximal):
    l1: Setting
    l2: Setting
    mask: Mask

    def _weights(self, x: Leaves, layout: Layout) -> tuple[Leaves, ...]:
        return tuple(leaf_strengths(s, self.mask, x, layout) for s in (self.l1, self.l2))

    def value(self, x: Leaves, layout: Layout) -> Scalar:
        term = lambda a, l1, l2: ((l1 + l2 / 2 * abs(a)) * abs(a)).sum()
        return combine(jnp.sum, map_leaves(term, (x, *self._weights(x, layout))), 0.0)

    def shrink(self, z: Leaves, gain: Gain, layout: Layout) -> tuple[Leaves, Gain]:
        def soften(a: jax.Array, size: jax.Array, l1: jax.Array, l2: jax.Array) -> jax.Array:
            return jnp.where(abs(a) < size * l1, 0, a - size * l1 * jnp.sign(a)) / (1 + size * l2)

        l1, l2 = self._weights(z, layout)
        left = map_leaves(lambda size, l2: size / (1 + size * l2), (gain.factors, l2))
        return map_leaves(soften, (z, gain.factors, l1, l2)), gain._replace(factors=left)


@recipe
def prox_elastic_net(l1: Rate, l2: Rate, mask: Mask = None, *, step_size: StepSize = None) -> Rule:
    """The proximal step for the penalty `l1 * sum(|p|) + l2 / 2 * sum(p**2)`. No state.

    Put it after an optimizer. It reads that optimizer's step size for each entry, so the run ends
    at the same minimum after Adam as after SGD. Where it cannot read it, it raises an error.

    Args:
        l1: a number, an array that broadcasts to every leaf, or a schedule. So is `l2`.
        mask: what to penalize, as in `add_decayed_weights`.
        step_size: states that the incoming step is `-step_size * gradient`, as behind `optax.sgd`.

    >>> tx = gradtx.chain(gradtx.adam(1e-3), gradtx.prox_elastic_net(0.01, 0.001))
    """
    return ElasticNet(step_size, l1, l2, mask)


@recipe
def prox_l1(strength: Rate, mask: Mask = None, *, step_size: StepSize = None) -> Transformation:
    """The proximal step for `strength * sum(|p|)`, which gives exact zeros. No state.

    Otherwise as `prox_elastic_net`.

    >>> tx, params = gradtx.chain(gradtx.sgd(0.5), gradtx.prox_l1(1.0)), jnp.array([0.3, 2.0])
    >>> gradtx.apply_updates(params, tx.update(jnp.zeros(2), tx.init(params), params)[0])
    Array([0. , 1.5], dtype=float32)
    """
    return prox_elastic_net(strength, 0.0, mask, step_size=step_size)
