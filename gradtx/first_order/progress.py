"""Reads how far a run has come."""

import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax

from gradtx.core.adapter import Adapter
from gradtx.core.algebra import Chain, Wrapper
from gradtx.core.rule import Rule
from gradtx.core.transformation import Transformation, rule_of
from gradtx.first_order.scaling import LearningRate
from gradtx.settings import Schedule, Tree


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
    """The rate that the next update of `tx` will use, with every constant factor that follows it.

    If `tx` runs inside an Optax wrapper, pass `tx` itself and the wrapper's state. The cuts of
    `reduce_on_plateau` are read from there, and so is the `learning_rate` that
    `optax.inject_hyperparams` last used. After any other Optax stage, a search or a function of
    your own, the rate cannot be told, which raises an error.

    >>> tx = gradtx.adam(optax.linear_schedule(0.5, 0.0, 2))
    >>> print(gradtx.learning_rate(tx, tx.update(1.0, tx.init(0.0))[1]))
    0.25
    """
    if (rate := rate_if_known(tx, state)) is None:
        raise ValueError(
            "expected one scale_by_learning_rate stage, and nothing that may rescale its step: "
            "pass the gradtx optimizer itself, with no Optax or custom stage after its rate. For "
            "the rate before such a stage, pass the optimizer that comes first, and its own state"
        )
    return rate


def rate_if_known(tx: Any, state: Tree) -> jax.Array | None:
    stages = list(_in_order(rule_of(tx)))
    injected = list(filter(_injects, jax.tree.leaves(state, _injects)))
    sets_rate = lambda rule: isinstance(rule, LearningRate) or _is_injection(rule)
    places = [at for at, rule in enumerate(stages) if sets_rate(rule)]
    if len(injected) > 1 or len(places) > 1 or not (injected or places):
        return None
    factors = [rule.rate_factor for rule in stages[places[0] :]] if places else [None]
    if injected:
        factors[0] = injected[0].hyperparams["learning_rate"]
    for later in _later_states(state):
        on_plateau = isinstance(later, optax.contrib.ReduceLROnPlateauState)
        factors.append(later.scale if on_plateau else None)
    if any(factor is None for factor in factors):
        return None

    def current(factor: Any) -> Any:
        if not isinstance(factor, Schedule):
            return factor
        # An Optax stage may hide a slower count than the chain's own.
        wraps = any(isinstance(rule, Adapter) for rule in stages)
        return factor(_counts(state)[0] if wraps else step_count(state))

    return jnp.asarray(math.prod(map(current, factors)))


def _in_order(rule: Rule) -> Iterator[Rule]:
    """The stages that run one after another. Branches stay within the rule that merges them."""
    if isinstance(rule, Chain | Wrapper):
        for part in rule.parts():
            yield from _in_order(part)
    else:
        yield rule


def _is_injection(rule: Rule) -> bool:
    name = getattr(rule.pair_update, "__qualname__", "") if isinstance(rule, Adapter) else ""
    return name.startswith("inject_hyperparams")


def _injects(node: Tree) -> bool:
    return "learning_rate" in getattr(node, "hyperparams", ())


def _later_states(state: Tree) -> Iterator[Tree]:
    """The states of the stages that follow the optimizer in any `optax.chain` around it."""
    is_optimizer = lambda node: is_state(node) or _injects(node)

    def size(tree: Tree) -> int:
        # A stateless gradtx stage has a count too, so the optimizer is the one with the most state.
        return sum(len(x) for x in jax.tree.leaves(tree, is_optimizer) if is_optimizer(x))

    if is_state(state) or not size(state):
        return
    children = jax.tree.leaves(state, lambda node: node is not state)
    at = max(range(len(children)), key=lambda at: size(children[at]))
    if type(state) is tuple:
        yield from children[at + 1 :]
    if children[at] is not state:
        yield from _later_states(children[at])
