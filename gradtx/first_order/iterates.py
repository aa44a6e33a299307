"""Averages of the parameters, which are the ones to evaluate."""

import functools
import operator
from collections.abc import Callable
from typing import ClassVar

import jax
import jax.numpy as jnp
import optax

from gradtx.arrays.dtypes import widen
from gradtx.arrays.numerics import nonzero
from gradtx.core.algebra import chain
from gradtx.core.buffers import Buffer, Shared
from gradtx.core.leaves import Layout, keyed, map_leaves
from gradtx.core.rounding import Remainder
from gradtx.core.rule import Buffers, Context, Declared, Kind, Rule
from gradtx.core.transformation import Transformation, recipe
from gradtx.first_order.averages import Debiased
from gradtx.first_order.scaling import add_decayed_weights, scale_by_learning_rate, scale_by_rms
from gradtx.settings import (
    Decay,
    Leaves,
    Mask,
    NonNegative,
    OptionalCount,
    Rate,
    Scalar,
    Setting,
    Tree,
    complement,
    derive,
)


class AverageParams(Debiased):
    gives: ClassVar[Kind] = "step"
    rate_factor = 1.0

    def buffers(self, layout: Layout) -> Declared:
        return super().buffers(layout) | {"average": Buffer("exact", "params")}

    def update(self, inputs: Leaves, buffers: Buffers, context: Context) -> tuple[Leaves, Buffers]:
        landing = map_leaves(jnp.add, (context.unrounded_params, inputs))
        weight = self.weight / self.share(buffers, context.count, 1)
        moved = map_leaves(_moved, (buffers["average"], landing), [weight])
        return inputs, self.advanced(buffers) | {"average": moved}


def _moved(mean: jax.Array, x: jax.Array, weight: Scalar) -> jax.Array:
    return mean + weight * (x - mean)


@recipe
def average_params(decay: Decay = 0.999) -> Rule:
    """Keep a bias-corrected moving average of the parameters after each step, for `eval_params`.

    It goes last in a chain, and passes the step on. State: one float32 or wider buffer.

    >>> tx = gradtx.chain(gradtx.adamw(1e-3), gradtx.average_params(0.99))
    """
    return AverageParams(complement(decay), callable(decay))


class ScheduleFree(Rule):
    """Steps move a point z. The parameters lie between z and its weighted average x.

    The state is x less the parameters. That is small, so it keeps its digits beside narrow ones.
    """

    toward_z: Setting  # One minus b1.
    next_rate: Setting
    power: Setting

    gives: ClassVar[Kind] = "step"
    rate_factor = 1.0

    def buffers(self, layout: Layout) -> Declared:
        scalars = {"top_rate": Shared(), "total_weight": Shared(), "toward_z": Shared(1.0)}
        return {"to_average": Buffer("exact"), **scalars}

    def update(self, inputs: Leaves, buffers: Buffers, context: Context) -> tuple[Leaves, Buffers]:
        top_rate = jnp.maximum(buffers["top_rate"], jnp.max(self.next_rate))
        # The total is kept in units of the newest weight, which is the top rate to a power.
        older = (buffers["top_rate"] / nonzero(top_rate)) ** self.power
        total = older * buffers["total_weight"] + 1
        old, share = buffers["to_average"], 1 / total
        x_to_z = map_leaves(_less, (inputs, old), [1 / buffers["toward_z"]])
        new = map_leaves(jnp.multiply, [x_to_z], [(share - 1) * self.toward_z])
        steps = map_leaves(_step, (x_to_z, old, new), [share])
        scalars = {"top_rate": top_rate, "total_weight": total, "toward_z": self.toward_z}
        return steps, {"to_average": new, **scalars}


def _less(x: jax.Array, y: jax.Array, factor: Scalar) -> jax.Array:
    return x - factor * y


def _step(x_to_z: jax.Array, old: jax.Array, new: jax.Array, share: Scalar) -> jax.Array:
    """The move of x, less the change in the way from the parameters to it."""
    return share * x_to_z - (new - old)


@recipe
def schedule_free(b1: Decay, next_rate: Rate, power: NonNegative) -> Rule:
    return ScheduleFree(complement(b1), next_rate, power)


def _warmed(steps: int, count: jax.Array) -> jax.Array:
    return jnp.minimum(count / steps, 1)


def _one_step_on(schedule: Callable, count: jax.Array) -> Scalar:
    return schedule(optax.safe_increment(count))


@recipe
def schedule_free_adamw(
    learning_rate: Rate = 0.0025,
    warmup_steps: OptionalCount = None,
    b1: Decay = 0.9,
    b2: Decay = 0.999,
    eps: NonNegative = 1e-8,
    weight_decay: Rate = 0.0,
    weight_lr_power: NonNegative = 2.0,
    *,
    mask: Mask = None,
) -> Transformation:
    """AdamW with no decay of the rate to plan (Defazio et al., 2024). Evaluate at `eval_params`.

    RMSProp's steps move a point z, whose average x weighs each by the highest rate so far to the
    power `weight_lr_power`. The parameters are `b1 * x + (1 - b1) * z`. Two buffers.

    >>> tx = gradtx.schedule_free_adamw(1e-3, warmup_steps=100)
    """
    rate = learning_rate
    if warmup_steps is not None:
        rate = derive(operator.mul, rate, functools.partial(_warmed, warmup_steps))
    # As in Optax, a point's weight comes from the rate of the step after it.
    next_rate = functools.partial(_one_step_on, rate) if callable(rate) else rate
    return chain(
        scale_by_rms(b2, eps, debias=True),
        add_decayed_weights(weight_decay, mask),
        scale_by_learning_rate(rate),
        schedule_free(b1, next_rate, weight_lr_power),
    )


def _has_average(state: dict) -> bool:
    return not {"average", "to_average"}.isdisjoint(state)


def _averaging(state: Tree) -> list:
    """The states that keep an average, wherever Optax or Flax has put them."""
    is_optaxs = lambda node: isinstance(node, optax.contrib.ScheduleFreeState)
    is_whole = lambda node: is_optaxs(node) or (isinstance(node, dict) and "count" in node)
    found = []
    for node in filter(is_whole, jax.tree.leaves(state, is_whole)):
        if is_optaxs(node):
            found.append(node)
        else:
            found += _averaging(list(node.values())) + [node] * _has_average(node)
    return found


def has_average(state: Tree) -> bool:
    return bool(_averaging(state))


def eval_params(state: Tree, params: Tree) -> Tree:
    """The parameters to evaluate and to keep: their average if `state` has one, or else themselves.

    `average_params` and the schedule-free methods have one. `state` may be inside Optax's wrappers.

    >>> tx, params = gradtx.chain(gradtx.sgd(1.0), gradtx.average_params(0.5)), jnp.zeros(())
    >>> state = tx.init(params)
    >>> for gradient in -3.0, -3.0:
    ...     updates, state = tx.update(gradient, state, params)
    ...     params += updates
    >>> print(params, gradtx.eval_params(state, params))
    6.0 5.0
    """
    if not (states := _averaging(state)):
        return params
    layout = Layout(params)
    points = dict(zip((layout.keys[index] for index in layout.active), layout.arrays, strict=True))
    for own in states:
        if not isinstance(own, dict):
            b1, zs = widen(own.b1), _arrays(own.z, points)
            points |= {k: (points[k] - (1 - b1) * z) / b1 for k, z in zs.items()}
            continue
        offsets = _arrays(own.get("to_average"), points)
        held = _arrays(Remainder.values(own.get("remainder")), points)
        points |= {k: points[k] + (x + held.get(k, 0)) for k, x in offsets.items()}
        points |= _arrays(own.get("average"), points)
    return layout.restore(list(points.values()))


def _arrays(buffer: Tree, points: dict) -> dict:
    arrays = {keys: x for keys, x in keyed(buffer).items() if x is not None}
    if unknown := arrays.keys() - points.keys():
        raise ValueError(f"the state is for other parameters: they lack {'/'.join(min(unknown))!r}")
    return arrays
