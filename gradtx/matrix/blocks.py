"""Rules that keep state for each block of each matrix, and refresh it now and then."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from gradtx.arrays.dtypes import storage, widen
from gradtx.arrays.loops import while_loop
from gradtx.arrays.placement import device_count, shard, with_auto_axes
from gradtx.core.buffers import Shared
from gradtx.core.leaves import Layout
from gradtx.core.rule import Buffers, Context, Declared, Rule
from gradtx.matrix.batches import Group, groups_of, joined
from gradtx.matrix.views import Choices, Side, report
from gradtx.settings import Leaves, Tree

_BLOCK = "the block itself"  # The key under which it travels with its state.


def if_due(refresh: Callable, due: jax.Array, state: Tree) -> Tree:
    """`refresh(state)`, or `state`."""
    if isinstance(due, jax.core.Tracer):
        return _if_due(refresh, due, state)
    return refresh(state) if due else state


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _if_due(refresh: Callable, due: jax.Array, state: Tree) -> Tree:
    # `lax.cond` would copy the state, and under `vmap` always refresh.
    once = lambda carry: (jnp.array(False), refresh(carry[1]))
    return while_loop(lambda carry: carry[0], once, (due, state))[1]


@_if_due.defjvp
def _if_due_jvp(refresh: Callable, primals: tuple, tangents: tuple) -> tuple:
    # Such a loop has no reverse mode.
    either = lambda state: jax.lax.cond(primals[0], refresh, lambda same: same, state)
    return jax.jvp(either, primals[1:], tangents[1:])


def _repeated(count: int, leaf: jax.Array, x: jax.Array) -> jax.Array:
    return shard(jnp.repeat(x[None], count, axis=0), leaf)


@dataclasses.dataclass(frozen=True)
class _ByPath(Shared):
    """For each leaf's path, arrays whose first axis runs over its blocks."""

    groups: Callable[[], dict[str, Group]] = dict

    def write(self, new: Tree, *args: Any) -> Tree:  # type: ignore[override]
        """Store them as they were at the start: in their own dtype, split over the devices."""
        return jax.tree.map(shard, super().write(new, *args), new)

    def upgraded(self, stored: Tree, layout: Layout) -> Tree:
        """Format 1 kept one batch for each shape of block."""
        if all(key.startswith("/") for key in stored):
            return stored
        groups = self.groups()
        saved = {name: len(batch["unit"]) for name, batch in stored.items()}
        if saved != (needed := {name: group.shape[0] for name, group in groups.items()}):
            raise ValueError(
                f"the state has factors for blocks {saved}, but the model needs {needed}. "
                'If gradtx 0.1 saved it for this model, pass matrices="shape"'
            )
        return separated(stored, groups, layout)


def separated(batches: dict, groups: dict[str, Group], layout: Layout) -> dict:
    """Each leaf's share of some batches, by path."""
    paths = layout.paths
    return {
        paths[at]: share
        for name, group in groups.items()
        for (at, _), share in zip(group.members, group.split(batches[name]), strict=True)
    }


def _budget(leaves: Leaves) -> int:
    """The entries that a device takes at once."""
    # A sixteenth of the model bounds the temporaries. Only a large batch fills an accelerator.
    least = 2**18 if jax.default_backend() == "cpu" else 2**24
    return max(sum(x.size for x in leaves) // device_count(leaves[0]) // 16, least)


class Batched(Rule):
    """Keeps state for each leaf's blocks, joins equal blocks in batches, and times refreshes."""

    every: int
    matrices: Choices

    name: ClassVar[str] = "blocks"
    cut = staticmethod(Side.compact)

    def groups(self, layout: Layout) -> dict[str, Group]:
        return groups_of(layout, self.matrices, self.cut)

    def block_state(self, group: Group, dtype: np.dtype) -> dict:
        raise NotImplementedError

    def _start(self, layout: Layout, dtype: Any) -> dict:
        states, paths, leaves = {}, layout.paths, layout.trainable
        for group in self.groups(layout).values():
            one = self.block_state(group, storage(group.dtype, dtype))
            for at, view in group.members:
                repeated = functools.partial(_repeated, view.blocks[0], leaves[at])
                states[paths[at]] = jax.tree.map(repeated, one)
        return states

    def buffers(self, layout: Layout) -> Declared:
        report(layout, self.matrices, self.cut)
        start = functools.partial(self._start, layout)
        clock = Shared(lambda _: jnp.zeros((), jnp.int32))
        by_path = _ByPath(start, "mean", groups=lambda: self.groups(layout))
        return {self.name: by_path, "refresh_in": clock}

    def batches(self, inputs: Leaves, buffers: Buffers, layout: Layout) -> tuple[dict, dict]:
        """Groups that fit the budget, and each one's list of states, in their working dtype."""
        stored, paths, groups, states = buffers[self.name], layout.paths, {}, {}
        for name, alike in self.groups(layout).items():
            one = jax.eval_shape(functools.partial(self.block_state, alike, alike.dtype))
            for at, view in alike.members:
                needed = [(view.blocks[0], *x.shape) for x in jax.tree.leaves(one)]
                if needed != list(map(jnp.shape, jax.tree.leaves(stored.get(paths[at])))):
                    leaf = layout.name(layout.active[at])
                    raise ValueError(f"the state's {self.name!r} does not fit {leaf} as {view}")
            for number, group in enumerate(alike.with_state(_budget(inputs), inputs[0])):
                groups[f"{name}_{number}"] = group
                states[f"{name}_{number}"] = [stored[paths[at]] for at, _ in group.members]
        return groups, jax.tree.map(widen, states)

    def clock(self, buffers: Buffers, context: Context) -> tuple[jax.Array, jax.Array]:
        """Whether a refresh is due, and the steps until the next."""
        due = buffers["refresh_in"] <= 0
        # The gradients' statistics change fastest at the start.
        interval = jnp.minimum(1 + context.count // 8, self.every).astype(jnp.int32)
        return due, jnp.where(due, interval, buffers["refresh_in"]) - 1


class BlockRule(Batched):
    """A rule that is written for one matrix, and runs on every block of every matrix of a model.

    gradtx cuts, batches and shards the blocks. Each has its shorter side as rows. Vectors pass
    unchanged. The first two fields are `every`, the most steps between two calls of `refresh`, and
    `matrices`, as in `on_matrices`.

    >>> class RowMeans(gradtx.extend.BlockRule):
    ...     def start(self, rows, columns, dtype):
    ...         return {"mean": jnp.zeros((rows.size, 1), dtype)}
    ...
    ...     def step(self, x, state):
    ...         mean = gradtx.extend.average(state["mean"], x.mean(1, keepdims=True), 0.1)
    ...         return x - mean, {"mean": mean}
    >>> tx = gradtx.chain(RowMeans(every=1, matrices=True), gradtx.sgd(0.1))
    """

    def start(self, rows: Side, columns: Side, dtype: np.dtype) -> dict[str, Tree]:
        """One block's state."""
        raise NotImplementedError(f"{type(self).__name__} must define start")

    def step(self, x: jax.Array, state: dict[str, Tree]) -> tuple[jax.Array, dict[str, Tree]]:
        """One block's output, and the entries of its state that changed."""
        raise NotImplementedError(f"{type(self).__name__} must define step")

    @staticmethod
    def refresh(state: dict[str, Tree]) -> dict[str, Tree]:
        """Costly work that follows some steps, and more of the early ones. Returns what changed."""
        return {}

    def block_state(self, group: Group, dtype: np.dtype) -> dict:
        return self.start(group.sides["left"], group.sides["right"], dtype)

    def update(self, inputs: Leaves, buffers: Buffers, context: Context) -> tuple[Leaves, Buffers]:
        groups, states = self.batches(inputs, buffers, context.layout)
        due, wait = self.clock(buffers, context)
        outputs, changed, paths = list(inputs), dict(buffers[self.name]), context.layout.paths
        for name, group in groups.items():
            places = [at for at, _ in group.members]
            advance = functools.partial(self._advance, group, _budget(inputs), due)
            if len(groups) > 1 and sum(x.size for x in inputs) > _budget(inputs):
                # On CPU, XLA would hold all batches' temporaries at once, but not all branches'.
                advance = functools.partial(jax.lax.cond, wait >= 0, advance, lambda *same: same)
            leaves, stepped = with_auto_axes(
                advance, {at: inputs[at] for at in places}, states[name]
            )
            for at, state in zip(places, stepped, strict=True):
                outputs[at], changed[paths[at]] = leaves[at], state
        return outputs, {self.name: changed, "refresh_in": wait}

    def _advance(
        self, group: Group, budget: int, due: jax.Array, leaves: Any, states: list
    ) -> tuple:
        def step(block: dict) -> dict:
            state = {name: x for name, x in block.items() if name != _BLOCK}
            output, changed = self.step(block[_BLOCK], state)
            return changed | {_BLOCK: output}

        leaves, most = dict(leaves), budget // math.prod(group.shape[1:])
        batch = _map_in_place(step, joined(states) | {_BLOCK: group.gather(leaves)}, most)
        group.scatter(batch.pop(_BLOCK), leaves)
        batch = if_due(lambda batch: _map_in_place(self.refresh, batch, most), due, batch)
        return leaves, group.split(batch)


def _map_in_place(fn: Callable[[dict], dict], batch: dict, most: int) -> dict:
    """Overwrite entries with those that `fn` gives. A device takes at `most` so many at once."""
    first = jax.tree.leaves(batch)[0]
    shares = math.gcd(len(first), device_count(first))
    share = len(first) // shares
    size = next(size for size in range(max(most, 1), 0, -1) if share % size == 0)
    if size == share:
        return batch | jax.vmap(fn)(batch)

    def advance(turn: jax.Array, batch: dict) -> dict:
        take = lambda x: jax.lax.dynamic_index_in_dim(x, turn, 1, keepdims=False)
        put = lambda new, x: jax.lax.dynamic_update_index_in_dim(x, new.astype(x.dtype), turn, 1)
        # Without the barriers XLA fuses reads into writes, and then has to copy the whole batch.
        blocks = jax.lax.optimization_barrier(jax.tree.map(take, batch))
        changed = jax.lax.optimization_barrier(jax.vmap(jax.vmap(fn))(blocks))
        return batch | {name: jax.tree.map(put, new, batch[name]) for name, new in changed.items()}

    # Each device loops over its own share, so that no block travels.
    in_turns = jax.tree.map(lambda x: x.reshape(shares, -1, size, *x.shape[1:]), batch)
    in_turns = jax.lax.fori_loop(0, share // size, advance, in_turns)
    return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 3), in_turns)
