"""Rules that keep state for each block of each matrix, and refresh it now and then."""

import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from gradtx.arrays.dtypes import storage, widen
from gradtx.arrays.placement import device_count, shard, with_auto_axes
from gradtx.core.buffers import Shared
from gradtx.core.leaves import Layout
from gradtx.core.rule import Buffers, Context, Declared, Rule
from gradtx.matrix.batches import Group, groups_of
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
    return jax.lax.while_loop(lambda carry: carry[0], once, (due, state))[1]


@_if_due.defjvp
def _if_due_jvp(refresh: Callable, primals: tuple, tangents: tuple) -> tuple:
    # Such a loop has no reverse mode.
    either = lambda state: jax.lax.cond(primals[0], refresh, lambda same: same, state)
    return jax.jvp(either, primals[1:], tangents[1:])


class _Batches(Shared):
    def write(self, new: Tree, *args: Any) -> Tree:  # type: ignore[override]
        """Store them as they were at the start: in their own dtype, split over the devices."""
        return jax.tree.map(shard, super().write(new, *args), new)


class Batched(Rule):
    """Keeps the state of equal blocks in one batch, and a clock for its refreshes."""

    every: int
    matrices: Choices

    name: ClassVar[str] = "blocks"
    cut = staticmethod(Side.compact)

    def groups(self, layout: Layout) -> dict[str, Group]:
        return groups_of(layout, self.matrices, self.cut)

    def block_state(self, group: Group, dtype: np.dtype) -> dict:
        raise NotImplementedError

    def buffers(self, layout: Layout) -> Declared:
        def batch(group: Group, dtype: Any) -> dict:
            count, leaf = group.shape[0], layout.trainable[group.members[0][0]]
            repeated = lambda x: shard(jnp.repeat(x[None], count, axis=0), leaf)
            return jax.tree.map(repeated, self.block_state(group, storage(group.dtype, dtype)))

        report(layout, self.matrices, self.cut)
        start = lambda dtype: {k: batch(x, dtype) for k, x in self.groups(layout).items()}
        clock = Shared(lambda _: jnp.zeros((), jnp.int32))
        return {self.name: _Batches(start, "mean"), "refresh_in": clock}

    def batches(self, buffers: Buffers, context: Context) -> tuple[dict, dict[str, Group]]:
        """The state in its working dtype, and its groups."""
        groups = self.groups(context.layout)
        needed = {name: group.shape[0] for name, group in groups.items()}
        count = lambda name, batch: next(map(len, jax.tree.leaves(batch)), needed.get(name))
        if (saved := {k: count(k, batch) for k, batch in buffers[self.name].items()}) != needed:
            raise ValueError(
                f"the state has factors for blocks {saved}, but the gradients need {needed}. "
                'If gradtx 0.1 saved it for this model, pass matrices="shape"'
            )
        return jax.tree.map(widen, buffers[self.name]), groups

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
        states, groups = self.batches(buffers, context)
        due, wait = self.clock(buffers, context)
        if not groups:
            return inputs, {}
        # A sixteenth at a time bounds the temporaries. Only a large batch fills an accelerator.
        least = 2**18 if jax.default_backend() == "cpu" else 2**24
        entries = max(sum(x.size for x in inputs) // device_count(inputs[0]) // 16, least)

        def step(block: dict) -> dict:
            state = {name: x for name, x in block.items() if name != _BLOCK}
            output, changed = self.step(block[_BLOCK], state)
            return changed | {_BLOCK: output}

        def over(name: str, fn: Callable, batch: dict) -> dict:
            return _map_in_place(fn, batch, entries // math.prod(groups[name].shape[1:]))

        def advance(leaves: Leaves, states: dict, due: jax.Array) -> tuple:
            stepped = {}
            for name, group in groups.items():
                stepped[name] = over(name, step, states[name] | {_BLOCK: group.gather(leaves)})
                group.scatter(stepped[name].pop(_BLOCK), leaves)
            refresh = lambda states: {k: over(k, self.refresh, x) for k, x in states.items()}
            return leaves, if_due(refresh, due, stepped), due

        outputs, states, _ = with_auto_axes(advance, list(inputs), states, due)
        return outputs, {self.name: states, "refresh_in": wait}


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
