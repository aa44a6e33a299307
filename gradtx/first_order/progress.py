"""Reads how far a run has come."""

from typing import Any

import jax
import jax.numpy as jnp

from gradtx.core.foreign import Foreign
from gradtx.core.settings import Scheduled, Tree
from gradtx.core.transformation import Transformation, rule_of
from gradtx.first_order.scaling import LearningRate


def is_state(node: Tree) -> bool:
    count = node.get("count") if isinstance(node, dict) else None
    return hasattr(count, "dtype") and count.dtype == jnp.int32  # type: ignore[union-attr]


def _counts(state: Tree) -> list[jax.Array]:
    """The count of the first gradtx state in a tree, then those of the states nested in it."""
    found = next(filter(is_state, jax.tree.leaves(state, is_leaf=is_state)), None)
    return [] if found is None else [found["count"], *_counts(list(found.values()))]


def step_count(state: Tree) -> jax.Array:
    """The number of updates that the optimizer has made.

    `state` may be wrapped, for instance by `optax.MultiSteps`; steps that only accumulated, or
    were skipped, do not count.

    >>> tx = optax.chain(optax.clip(1.0), gradtx.adam(1e-3))
    >>> print(gradtx.step_count(tx.update(1.0, tx.init(0.0))[1]))
    1
    """
    if counts := _counts(state):
        return counts[-1]
    raise ValueError("this is not the state of a gradtx transformation, and holds none")


def learning_rate(tx: Transformation, state: Tree) -> jax.Array:
    """The rate that the next update of `tx` will use.

    If `tx` runs inside an Optax wrapper, pass `tx` itself and the wrapper's state. A rate that
    `optax.inject_hyperparams` has put in the state is read from there.

    >>> tx = gradtx.adam(optax.linear_schedule(0.5, 0.0, 2))
    >>> print(gradtx.learning_rate(tx, tx.update(1.0, tx.init(0.0))[1]))
    0.25
    """
    rates = rates_of(tx, state)
    if len(rates) != 1:
        raise ValueError(
            f"expected one scale_by_learning_rate stage, but found {len(rates)}: "
            "pass the gradtx optimizer itself, with no Optax stage around it or after its rate"
        )
    return rates[0]


def rates_of(tx: Transformation, state: Tree) -> list[jax.Array]:
    """The next rate of each learning-rate stage that `tx` shows."""
    injects = lambda node: "learning_rate" in getattr(node, "hyperparams", ())
    if injected := list(filter(injects, jax.tree.leaves(state, is_leaf=injects))):
        return [node.hyperparams["learning_rate"] for node in injected]
    rules = list(rule_of(tx).walk())
    kinds = [type(rule) for rule in rules if isinstance(rule, LearningRate | Foreign)]
    if kinds[-1:] == [Foreign]:  # It may rescale the step.
        return []

    def current(rate: Any) -> jax.Array:
        if not isinstance(rate, Scheduled):
            return jnp.asarray(rate)
        # An Optax stage may hide a slower count than the chain's own.
        wraps = any(isinstance(rule, Foreign) for rule in rules)
        return jnp.asarray(rate.schedule(_counts(state)[0] if wraps else step_count(state)))

    return [current(rule.rate) for rule in rules if isinstance(rule, LearningRate)]
