"""What a transformation will do with a model, without allocating anything."""

from typing import Any

import jax

from gradtx.core.leaves import Layout
from gradtx.matrix.views import listener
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
    state: 25,632,780 bytes (count 4, eigenbases 32,772, mean 12,800,000, ...)
    """
    seen: dict[str, tuple] = {}
    layout, lines = Layout(params), []
    token = listener.set(seen)
    try:
        state = jax.eval_shape(lambda params: tx.init(params), params)  # A new function is traced.
    finally:
        listener.reset(token)
    for index, path, shape in zip(layout.active, layout.paths, layout.shapes, strict=True):
        role, view = seen.get(path, (None, None))
        note = {"embedding": "; an embedding", "head": "; a head"}.get(role or "", "")
        lines.append(f"{layout.name(index)} {shape}: {view or 'entry by entry'}{note}")
    parts = state if isinstance(state, dict) else {"optax": state}
    sizes = ", ".join(f"{name} {_bytes(part):,}" for name, part in parts.items())
    return "\n".join([*lines, f"state: {_bytes(state):,} bytes ({sizes})"])
