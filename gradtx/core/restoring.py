"""Fits a saved state to today's optimizer, model and format."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from gradtx.arrays.dtypes import widen
from gradtx.arrays.quantization import decode
from gradtx.core.binding import RESERVED, State, bind, unfrozen, with_current_keys
from gradtx.core.buffers import Quantized, Shared
from gradtx.core.leaves import Layout, keyed
from gradtx.core.optimizer import Optimizer
from gradtx.core.rounding import Remainder
from gradtx.core.rule import Slot
from gradtx.core.transformation import Stage, rule_of
from gradtx.settings import Tree


def restore_state(
    saved: State, tx: Stage, params: Tree, *, renamed: Mapping[str, str | None] | None = None
) -> State:
    """The state of `tx` for `params`, with everything that a `saved` state knows of them.

    Leaves are matched by path. One that is new starts afresh, and one that is gone is dropped.
    Buffers are converted to today's format and to the storage that `tx` uses. A state of another
    method is refused.

    Args:
        saved: a state, or what `flax.serialization.msgpack_restore` or Orbax read with no target.
        tx: a gradtx transformation.
        renamed: for the old path of a layer, its new one, or `None` to start it afresh.

    >>> old, tx = {"body": jnp.ones(2), "head": jnp.ones(3)}, gradtx.sgd(0.1, momentum=0.9)
    >>> _, saved = tx.update(old, tx.init(old))
    >>> new = {"encoder": jnp.ones(2), "adapter": jnp.ones(1)}
    >>> state = gradtx.restore_state(saved, tx, new, renamed={"body": "encoder"})
    >>> print(state["velocity"]["encoder"], state["velocity"]["adapter"])
    [1. 1.] [0.]
    """
    rule = rule_of(tx)
    fresh: Any = (Optimizer(rule) if tx is rule else tx).init(params)  # type: ignore[union-attr]
    if not all(isinstance(state, Mapping) and "count" in state for state in (saved, fresh)):
        raise TypeError(
            "restore_state takes the state of a gradtx transformation, and such a transformation. "
            "For an Optax Adam's state, use from_optax"
        )
    layout = unfrozen(rule, Layout(params))
    saved = with_current_keys(rule, layout, dict(saved))
    if others := (saved.keys() ^ fresh.keys()) - {*RESERVED, "skipped"}:
        raise ValueError(
            f"this is the state of another method: only one of the two has {sorted(others)}"
        )
    _check_renamed(saved, renamed or {})

    slots = list(bind(rule, layout, lambda key, *_: fresh[key]).slots())
    if "remainder" in fresh:
        held = Remainder(fresh["remainder"], layout)
        slots.append(Slot("", "remainder", held.buffer, held.layout, None, None))
    state = fresh | {"count": _like(saved["count"], fresh["count"], "count")}
    for slot in (slot for slot in slots if slot.key in saved):
        if isinstance(slot.buffer, Shared):
            old = slot.buffer.upgraded(saved[slot.key], slot.layout)
            old = _by_path(old, renamed or {})
            is_changed = old.keys() != _by_path(fresh[slot.key], {}).keys()
            if not (slot.buffer.couples_leaves and is_changed):
                state[slot.key] = _filled(fresh[slot.key], old, slot.key)
        else:
            old = _values(saved[slot.key], renamed or {})
            state[slot.key] = _converted(slot, state[slot.key], old, state["count"])
    return state


def _check_renamed(saved: State, renamed: Mapping) -> None:
    paths = _by_path(saved, {})
    if missing := [old for old in renamed if not any(f"/{old}/" in path for path in paths)]:
        raise ValueError(f"renamed has {missing[0]!r}, but the saved state has no such path")


def _by_path(tree: Tree, renamed: Mapping[str, str | None]) -> dict[str, Any]:
    """Each array by its keys, as in "/layer/kernel/", however the tree was stored."""
    found = {}
    for keys, leaf in keyed(tree).items():
        # Saved with no target, the box round a Flax parameter is one more key.
        names = [name for key in keys for name in key.split("/") if name]
        path = "/" + "".join(f"{name}/" for name in names)
        path = path.removesuffix("value/")
        old = next((old for old in renamed if f"/{old}/" in path), None)
        if leaf is not None and (old is None or renamed[old] is not None):
            found[path if old is None else path.replace(f"/{old}/", f"/{renamed[old]}/", 1)] = leaf
    return found


def _values(stored: Tree, renamed: Mapping) -> dict[str, Any]:
    if not Quantized.holds(stored):
        return _by_path(stored, renamed)
    codes, grids = (_by_path(stored[part], renamed) for part in ("codes", "grids"))
    return {path: decode(x, grids[path]) if path in grids else x for path, x in codes.items()}


def _converted(slot: Slot, stored: Tree, old: dict[str, Any], count: jax.Array) -> Tree:
    layout, buffer = slot.layout, slot.buffer
    values = layout.by_path(buffer.read(stored, layout, slot.key))
    if old and layout.active and slot.key != "remainder" and not _has_any(layout.whole(), old):
        raise ValueError(
            f"the saved state has none of the model's leaves, but {sorted(old)[:5]}: use renamed"
        )
    values = jax.tree.map(widen, _filled(values, old, slot.key))
    return buffer.write([values[path] for path in layout.paths], stored, layout, slot.key, count)


def _has_any(layout: Layout, old: dict) -> bool:
    return not old.keys().isdisjoint(_by_path(layout.by_path(layout.active), {}))


def _filled(fresh: Tree, old: dict[str, Any], key: str) -> Tree:
    treedef: Any
    leaves, treedef = jax.tree.flatten(fresh)
    for path, at in _by_path(treedef.unflatten(range(len(leaves))), {}).items():
        if path in old:
            leaves[at] = _like(old[path], leaves[at], key + path[:-1])
    return treedef.unflatten(leaves)


def _like(old: Any, fresh: jax.Array, name: str) -> jax.Array:
    if jnp.shape(old) != fresh.shape:
        raise ValueError(
            f"the saved state's {name!r} has shape {jnp.shape(old)}, not {fresh.shape}. "
            "To start a layer afresh, pass renamed={its path: None}"
        )
    array = jnp.array(old, fresh.dtype)
    return jax.device_put(array, fresh.sharding) if len(fresh.devices()) > 1 else array
