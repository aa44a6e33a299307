"""The augmented Lagrangian, around any optimizer."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from gradtx.constraints.kinds import Constraints, Values, as_constraints, outputs_of, values_of
from gradtx.core.algebra import Wrapper
from gradtx.core.buffers import Shared
from gradtx.core.leaves import Layout
from gradtx.core.optimizer import loss_of_leaves
from gradtx.core.rule import Buffers, Context, Declared, Rule
from gradtx.core.transformation import Stage, recipe, rule_of
from gradtx.data import as_arguments
from gradtx.linalg import vectors as v
from gradtx.linalg.vectors import Space, Vector
from gradtx.second_order.objective import WithLoss
from gradtx.settings import Fraction, Leaves, Positive, Setting


class Lagrangian(Wrapper):
    constraints: tuple
    penalty: Setting
    rate: Setting
    args: tuple

    keywords = ("args",)
    adds_penalty = True

    def _values(self, layout: Layout, leaves: Leaves, args: Any) -> Values:
        outputs = outputs_of(self.constraints, layout.restore(leaves), *as_arguments(args))
        return values_of(self.constraints, outputs)

    def buffers(self, layout: Layout) -> Declared:
        def zeros(_: Any) -> jax.Array:
            values = lambda leaves: self._values(layout, leaves, self.args).entries
            shape = jax.eval_shape(values, layout.types).shape if layout.active else ()
            return jnp.zeros(shape, layout.dtype)

        return {"multipliers": Shared(zeros)}

    def update(self, inputs: Leaves, buffers: Buffers, context: Context) -> tuple[Leaves, Buffers]:
        if not context.params:
            return super().update(inputs, buffers, context)
        layout, extras, old = context.layout, dict(context.extras), buffers["multipliers"]
        space, args = Space(layout), extras.get("args", self.args)

        def augmentation(x: Vector) -> tuple[jax.Array, Values]:
            values = self._values(layout, space.join(x), args)
            return values.augmentation(old, self.penalty), values

        (added, values), slope = jax.value_and_grad(augmentation, has_aux=True)(space.point)
        with_slope = lambda gradient: space.join(v.add_scaled(gradient, 1, slope))
        if extras.get("value_fn") is not None:
            loss = loss_of_leaves(context.extras, layout)
            at = lambda x: loss(space.join(x)) + augmentation(x)[0]
            extras["value_fn"] = lambda params: at(space.vector(params, "the parameters"))
        if extras.get("value") is not None:
            extras["value"] += added
        if extras.get("grad") is not None:
            extras["grad"] = space.tree(
                space.split(with_slope(space.vector(extras["grad"], "grad")))
            )

        context = dataclasses.replace(context, extras=extras)
        outputs, changed = super().update(with_slope(space.split(inputs)), buffers, context)
        new = old + self.rate * (values.next_multipliers(old, self.penalty) - old)
        return outputs, changed | {"multipliers": new}


@recipe
def augmented_lagrangian(
    tx: Stage,
    constraints: Constraints,
    penalty: Positive = 1.0,
    rate: Fraction = 0.01,
    args: tuple = (),
) -> Rule:
    """Train with `tx` under constraints, which come to hold as their multipliers settle.

    For a constraint `c` with multiplier `m`, let `target = m - penalty * c`, cut off at 0 for an
    inequality. Then `tx` is given `gradient - target * grad(c)`, and `m` moves toward `target` by
    the share `rate`. A search in `tx` follows the matching loss. State: `multipliers`, one array.

    Args:
        tx: any optimizer.
        constraints: a list of `equal_zero(fn)` and `non_negative(fn)`, each `fn(params, *args)`.
        penalty: in units of the loss over those of `c**2`. Raise it if `c` swings or lags.
        rate: lower it if `c` is noisy, or if `tx` moves slowly.
        args: for the constraints. `update(..., args=batch)` replaces them for one step.

    >>> tx = gradtx.augmented_lagrangian(gradtx.adam(0.01), [gradtx.equal_zero(jnp.sum)])
    """
    inner = rule_of(tx)
    if any(isinstance(rule, WithLoss) for rule in inner.walk()):
        raise ValueError("with_loss goes outside augmented_lagrangian, which adds to the loss")
    if not (constraints := as_constraints(constraints)):
        raise ValueError("augmented_lagrangian needs one constraint or more")
    return Lagrangian(inner, constraints, penalty, rate, args)
