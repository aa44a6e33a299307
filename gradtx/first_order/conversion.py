"""Changes how an optimizer's state is stored, or takes one over from Optax."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from gradtx.arrays.dtypes import widen
from gradtx.core.algebra import Accumulate, Wrapper
from gradtx.core.binding import RESERVED, bind
from gradtx.core.leaves import Layout
from gradtx.core.rule import Declared, Rule
from gradtx.core.transformation import Stage, recipe, rule_of
from gradtx.first_order.progress import is_state
from gradtx.settings import Tree
from gradtx.staging.compiling import all_concrete


class InBfloat16(Wrapper):
    storage = "bfloat16"

    def buffers(self, layout: Layout) -> Declared:
        slots = bind(self.inner, layout, lambda *_: None).slots()
        if layout.active and all(slot.buffer.kind == "exact" for slot in slots):
            raise ValueError(f"this transformation keeps no buffer that {self.storage} could hold")
        return {}


class In8bit(InBfloat16):
    storage = "8bit"


@recipe
def in_bfloat16(tx: Stage) -> Rule:
    """Keep the large buffers of `tx` in bfloat16, which halves its state.

    These are all means and magnitudes, the matrix methods' factors, and L-BFGS's history.
    Buffers are rounded up or down at random, so that a slow average does not stall. The randomness
    comes from the step count, so runs repeat exactly.

    >>> gradtx.state_bytes(gradtx.in_bfloat16(gradtx.adam(1e-3)), jnp.zeros(1000))
    4004
    """
    return InBfloat16(rule_of(tx))


@recipe
def in_8bit(tx: Stage) -> Rule:
    """Keep the means and magnitudes of `tx` in 8 bits, with the remainder of narrow parameters.

    Each block of about 32 entries has a logarithmic grid that spans its magnitudes, so that none is
    too small for it. Rounding is at random, as in `in_bfloat16`. Matrix factors, a `BlockRule`'s
    state and L-BFGS's history need more digits, and go to bfloat16, as buffers with `axes` do.

    >>> gradtx.state_bytes(gradtx.in_8bit(gradtx.adam(1e-3)), jnp.zeros((10, 320)))
    7204
    """
    return In8bit(rule_of(tx))


def from_optax(state: Tree, tx: Any, params: Tree) -> Tree:
    """The state of `tx`, a gradtx Adam or AdamW, that goes on from the `state` of an Optax one.

    Both may be inside Optax's wrappers, if they are inside the same ones.

    >>> params, tx = jnp.ones(3), gradtx.adamw(1e-3)
    >>> _, old = optax.adamw(1e-3).update(params, optax.adamw(1e-3).init(params), params)
    >>> updates, new = tx.update(params, gradtx.from_optax(old, tx, params), params)
    """
    if not (found := _nodes(state, optax.ScaleByAdamState)):
        raise ValueError("expected the state of an Optax Adam, but found none")
    if all_concrete(found) and any(_is_adamax(x, _weights(tx)) for x in found):
        raise ValueError("this is Adamax's state, whose second moment is no mean of squares")
    return _taken_over(state, tx.init(params))


def _nodes(tree: Tree, kind: type) -> list:
    is_kind = lambda node: type(node) is kind
    return list(filter(is_kind, jax.tree.leaves(tree, is_leaf=is_kind)))


def _taken_over(old: Tree, fresh: Tree) -> Tree:
    if not is_state(fresh):
        if not jax.tree.leaves(fresh):
            return fresh
        if isinstance(fresh, jax.Array):
            return jnp.array(old, fresh.dtype)
        children: Callable = lambda node: jax.tree.flatten(
            node, is_leaf=lambda part: part is not node
        )
        (parts, form), (fresh_parts, fresh_form) = children(old), children(fresh)
        if form != fresh_form:
            raise ValueError(f"the optimizers have different wrappers: {form} and {fresh_form}")
        return jax.tree.unflatten(form, map(_taken_over, parts, fresh_parts))
    buffers = fresh.keys() - {*RESERVED, "skipped"}
    if buffers == {"optax"} and (wrapped := _nodes(old, type(fresh["optax"]))):
        return fresh | {"optax": _taken_over(wrapped[0], fresh["optax"])}
    if buffers != {"mean", "rms"}:
        raise ValueError(f"tx must keep Adam's buffers, 'mean' and 'rms', not {sorted(fresh)}")
    if len(found := _nodes(old, optax.ScaleByAdamState)) != 1:
        raise ValueError(f"expected the state of one Optax Adam, but found {len(found)}")
    masked = (
        len(_nodes(found[0].mu, optax.MaskedNode)),
        len(_nodes(fresh["mean"], optax.MaskedNode)),
    )
    if _nodes(old, optax.MultiStepsState) or masked[0] != masked[1]:
        raise ValueError("pass as tx the whole new optimizer, inside the same Optax wrappers")

    def convert(name: str, buffer: Tree, fn: Callable) -> Tree:
        layout = Layout(fresh[name])
        pairs = zip(layout.pick(buffer, "Optax's state"), layout.trainable, strict=True)
        return layout.place([jnp.array(fn(widen(x)), like.dtype) for x, like in pairs])

    return fresh | {
        "count": jnp.array(found[0].count, jnp.int32),
        "mean": convert("mean", found[0].mu, lambda x: x),
        "rms": convert("rms", found[0].nu, lambda x: abs(x) ** 0.5),
    }


def _weights(tx: Any) -> dict[str, float]:
    """One minus the decay of each average in `tx`, where that can be seen and is constant."""
    averages = (rule for rule in rule_of(tx).walk() if isinstance(rule, Accumulate))
    return {x.name: x.settings[0] for x in averages if x.settings and type(x.settings[0]) is float}


def _is_adamax(state: optax.ScaleByAdamState, weights: dict[str, float]) -> bool:
    """Optax gives both one type. But `|mu|` follows Adamax's `nu`, and the root of Adam's."""
    sample = lambda x: np.float64(abs(widen(x).ravel()[:10_000]))
    samples = lambda tree: np.concatenate([[], *map(sample, Layout(tree).trainable)])
    mu, nu = samples(state.mu), samples(state.nu)
    seen = (mu > 0) & (nu > 0)
    if not seen.any() or (mu > 1.05 * nu).any():
        return False
    mu, nu, count = mu[seen], nu[seen], np.asarray(state.count)
    if count <= 100 and {"mean", "rms"} <= weights.keys():
        # So early, not all of Adam's steps can have died down.
        of_mu, of_nu = (1 - (1 - weights[name]) ** count for name in ("mean", "rms"))
        if (mu / of_mu / np.sqrt(nu / of_nu)).max() < 0.15 < (mu / of_mu / nu).max():
            return True
    adam, adamax = (np.log(mu / nu**power).var() + 1e-12 for power in (0.5, 1))
    return bool(len(mu) / 2 * np.log(adam / adamax) > np.log(1e6))  # A likelihood ratio.
