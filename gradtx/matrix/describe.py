"""What a transformation will do with a model, without allocating anything."""

from typing import Any

import jax

from gradtx.core.binding import unfrozen
from gradtx.core.leaves import Layout
from gradtx.core.transformation import rule_of
from gradtx.matrix.views import Seen, listener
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
    leaf ['embed'] (50000, 64): (50000 × 64), rows unfactored; an embedding
    state: 25,632,780 bytes (count 4, eigenbases 32,772, ...)
    """
    layout, seen, lines = Layout(params), Seen({}, {}), []
    trained = set(unfrozen(rule_of(tx), layout).active)
    token = listener.set(seen)
    try:
        state = jax.eval_shape(lambda params: tx.init(params), params)  # A new function is traced.
    finally:
        listener.reset(token)
    for index, path, shape in zip(layout.active, layout.paths, layout.shapes, strict=True):
        role, view = seen.views.get(path, (None, None))
        note = {"embedding": "; an embedding", "head": "; a head"}.get(role or "", "")
        note += f"; in the group {seen.groups[path]!r}" if path in seen.groups else ""
        treatment = (view or "entry by entry") if index in trained else "frozen"
        lines.append(f"{layout.name(index)} {shape}: {treatment}{note}")
    parts = state if isinstance(state, dict) else {"optax": state}
    sizes = ", ".join(f"{name} {_bytes(part):,}" for name, part in parts.items())
    return "\n".join([*lines, f"state: {_bytes(state):,} bytes ({sizes})"])
