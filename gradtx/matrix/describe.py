"""What a transformation will do with a model, without allocating anything."""

from typing import Any

import jax
import numpy as np

from gradtx.core.leaves import Layout
from gradtx.core.transformation import rule_of
from gradtx.matrix.factors import Factored
from gradtx.matrix.views import views_of
from gradtx.settings import Tree


def _bytes(tree: Tree) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def state_bytes(tx: Any, params: Tree) -> int:
    """The size of a gradtx or Optax transformation's state. `params` may be shapes alone.

    >>> gradtx.state_bytes(gradtx.adam(1e-3), jax.ShapeDtypeStruct((10**9,), jnp.float32))
    8000000004
    """
    return _bytes(jax.eval_shape(tx.init, params))


def describe(tx: Any, params: Tree) -> str:
    """How `tx` sees each leaf, and the size of each part of its state.

    >>> print(gradtx.describe(gradtx.soap(1e-3), {"embed": jnp.zeros((50_000, 64))}))
    leaf ['embed'] (50000, 64): (50000 × 64), rows unfactored
    state: 25,632,780 bytes (count 4, eigenbases 32,772, mean 12,800,000, ...)
    """
    layout, rules = Layout(params), [r for r in rule_of(tx).walk() if hasattr(r, "choices")]
    views = views_of(layout, rules[0].choices if rules else False)  # type: ignore[attr-defined]
    factored, lines = any(isinstance(rule, Factored) for rule in rules), []
    for index, view in zip(layout.active, views, strict=True):
        seen = "entry by entry" if view is None else view if factored else view.uncut()
        lines.append(f"{layout.name(index)} {np.shape(layout.leaves[index])}: {seen}")
    state = jax.eval_shape(tx.init, params)
    parts = state if isinstance(state, dict) else {"optax": state}
    sizes = ", ".join(f"{name} {_bytes(part):,}" for name, part in parts.items())
    return "\n".join([*lines, f"state: {_bytes(state):,} bytes ({sizes})"])
