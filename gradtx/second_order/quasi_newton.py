"""BFGS and L-BFGS: inverse Hessians learned from how the gradient changes."""

from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from gradtx.arrays.dtypes import cast, is_narrow, zero_stack
from gradtx.arrays.numerics import binade
from gradtx.core.algebra import chain
from gradtx.core.leaves import Layout
from gradtx.core.rounding import round_to
from gradtx.core.rule import Buffers, Context, Declared, Rule
from gradtx.core.transformation import Stage, Transformation, recipe
from gradtx.first_order.scaling import scale
from gradtx.linalg import vectors as v
from gradtx.linalg.vectors import Space, Vector, matmul
from gradtx.second_order.line_search import wolfe_search
from gradtx.second_order.memory import Memory, zero_vector
from gradtx.second_order.objective import problem_of, unblocked
from gradtx.settings import Count, Leaves

BFGS_LIMIT = 10_000


class _Secant(NamedTuple):
    """A step and the change in the gradient, both divided by `unit` to keep squares in range."""

    s: Vector
    y: Vector
    unit: jax.Array
    point: Vector  # Where the step ended.
    gradient: Vector

    @classmethod
    def since(cls, memory: dict, x: Vector, gradient: Vector) -> "_Secant":
        saved, needed = ([leaf.shape for leaf in vector] for vector in (memory["point"], x))
        if saved != needed:
            raise ValueError(f"the state is for leaves of shapes {saved}, not {needed}")
        unit = v.peak(gradient)
        inverse = binade(unit, memory["unit"])[1]
        s = v.each(lambda new, old: (new - old) * inverse, x, memory["point"])
        y = v.each(lambda new, old: new * inverse - old * inverse, gradient, memory["gradient"])
        return cls(s, y, unit, x, gradient)


def _empty_memory(layout: Layout) -> dict:
    scalars = {name: jnp.zeros((), layout.dtype) for name in ("unit", "scale", "boost")}
    return scalars | {"point": zero_vector(layout), "gradient": zero_vector(layout)}


def _screen(
    old: dict, pair: _Secant, sy: jax.Array, yy: jax.Array, sg: jax.Array
) -> tuple[dict, jax.Array, jax.Array]:
    """The new memory, whether to learn from the pair, and whether to forget all others.

    `scale` is the multiple of the identity that the estimate starts from. It is zero until a
    gradient has been seen; the first step then has length 1.
    """
    started = old["scale"] > 0
    usable = started & (sy > 0) & (yy > 0) & jnp.isfinite(sy / yy) & jnp.isfinite(1 / sy)
    # The parameters stand still when a search has failed.
    stood_still = (sy == 0) & (sg == 0)
    first = jnp.where(yy > 0, binade(pair.unit, old["unit"])[1] / jnp.sqrt(yy), 0)
    # Where the loss curves down, the estimate learns nothing and its steps are too short.
    curves_down = started & (sy <= 0) & ~stood_still
    memory = {
        "point": pair.point,
        "gradient": pair.gradient,
        "unit": pair.unit,
        "scale": jnp.where(usable, sy / yy, jnp.where(started, old["scale"], first)),
        "boost": jnp.where(curves_down, jnp.minimum(2 * old["boost"], 2**20), 1),
    }
    return memory, usable, stood_still | ~started


class QuasiNewton(Rule):
    name: ClassVar[str]

    needs_fixed_loss = True

    def update(self, inputs: Leaves, buffers: Buffers, context: Context) -> tuple[Leaves, Buffers]:
        space = Space(context.layout)
        if not context.params:
            return inputs, {}
        old, x, gradient = buffers[self.name], space.point, space.split(inputs)
        old |= {"scale": jnp.where(old["same_leaves"], old["scale"], 0)}
        bounds = problem_of(context).bounds
        if not bounds:
            direction, memory = self.learn(old, _Secant.since(old, x, gradient), gradient)
            return space.join(direction), {self.name: memory}
        # Work on the entries that no bound holds: as long as those stay the same, this is the
        # method itself on a smaller problem.
        gradient = space.vector(context.extras["grad"], "grad")
        free, pair = unblocked(x, v.scaled(-1, gradient), bounds), _Secant.since(old, x, gradient)
        y = v.each(lambda y, s, f: jnp.where((f != 0) | (s != 0), y, 0), pair.y, pair.s, free)
        direction, memory = self.learn(old, pair._replace(y=y), v.masked(gradient, free))
        return space.join(v.masked(direction, free)), {self.name: memory}

    def learn(self, old: dict, pair: _Secant, vector: Vector) -> tuple[Vector, dict]:
        """`vector` times the estimate, once that has learned from the pair, and the new memory."""
        raise NotImplementedError


class LimitedMemory(QuasiNewton):
    name = "lbfgs"
    size: int

    def buffers(self, layout: Layout) -> Declared:
        zeros = lambda *shape: jnp.zeros((self.size, *shape), layout.dtype)

        def start(dtype: Any) -> dict:
            pairs = [zero_stack(x, 2 * self.size, dtype) for x in Space(layout).point]
            return _empty_memory(layout) | {
                "pairs": pairs,  # The rows are s and y in turn.
                "slot": jnp.zeros((), jnp.int32),
                "inverse_sy": zeros(self.size),
                "yy": zeros(self.size),
                "sy": zeros(),
                "projections": zeros(2),
            }

        return {self.name: Memory(start, "mean")}

    def learn(self, old: dict, pair: _Secant, vector: Vector) -> tuple[Vector, dict]:
        size = len(old["sy"])
        slot = old["slot"] % size
        if narrow := any(map(is_narrow, old["pairs"])):
            rounded = lambda vector: [round_to(leaf, jnp.bfloat16) for leaf in vector]
            pair = pair._replace(s=rounded(pair.s), y=rounded(pair.y))

        def insert(rows: jax.Array, s: jax.Array, y: jax.Array) -> jax.Array:
            # Unlike `stack`, this is computed straight into the history.
            both = jnp.where(jax.lax.broadcasted_iota(int, (2, *s.shape), 0) == 0, s, y)
            return jax.lax.dynamic_update_slice_in_dim(rows, cast(both, rows.dtype), 2 * slot, 0)

        pairs = v.each(insert, old["pairs"], pair.s, pair.y)

        # The history is read twice in all: here and in the last line. Its products with the new
        # `y` are the change in its products with the gradient.
        projections = v.project(pairs, vector).reshape(size, 2)
        sy, yy = v.dot(pair.s, pair.y), v.dot(pair.y, pair.y)
        memory, usable, forget = _screen(old, pair, sy, yy, projections[slot, 0])
        with_y = (projections - old["projections"]) * binade(pair.unit, old["unit"])[1]
        if narrow or vector is not pair.gradient:  # Then `y` is not quite that change.
            with_y = v.project(pairs, pair.y).reshape(size, 2)

        # Byrd, Nocedal and Schnabel's compact form. It needs the inverse of the matrix of s_i · y_j
        # with i no later than j, which gains a column for the new pair and loses the oldest row.
        others = (jnp.arange(size) != slot) & (old["sy"] > 0) & ~forget
        here = (jnp.arange(size) == slot) & usable
        with_y, kept = jnp.where(others[:, None], with_y, 0), others[:, None] & others
        inverse = jnp.where(kept, old["inverse_sy"], 0)
        column = jnp.where(here, 1, -matmul(inverse, with_y[:, 0])) / sy
        inverse = jnp.where(here, column[:, None], inverse)
        column = jnp.where(here, yy, with_y[:, 1])
        gram = jnp.where(here, column[:, None], jnp.where(kept, old["yy"], 0))
        gram = jnp.where(here[:, None], column, gram)
        diagonal = jnp.where(here, sy, jnp.where(others, old["sy"], 0))

        sg, yg = jnp.where(diagonal[:, None] > 0, projections, 0).T
        alphas, gamma = matmul(inverse, sg), memory["scale"]
        on_s = matmul(diagonal * alphas + gamma * (matmul(gram, alphas) - yg), inverse)
        weights = memory["boost"] * jnp.stack([on_s, -gamma * alphas], axis=1).ravel()
        gamma = memory["boost"] * gamma

        return v.add_scaled(v.scaled(gamma, vector), 1, v.expand(weights, pairs)), memory | {
            "pairs": pairs,
            "slot": (slot + usable) % size,
            "inverse_sy": inverse,
            "yy": gram,
            "sy": diagonal,
            "projections": projections,
        }


@recipe
def scale_by_lbfgs(memory_size: Count = 10) -> Rule:
    """Multiply by an inverse Hessian estimated from the last `memory_size` steps.

    Needs `params` and a deterministic loss. Time and state: `2 * memory_size + 2` copies of the
    parameters. Steps on which the loss did not curve upward are left out.

    >>> tx = gradtx.chain(gradtx.scale_by_lbfgs(), gradtx.scale_by_learning_rate(0.5))
    """
    return LimitedMemory(memory_size)


class Dense(QuasiNewton):
    name = "bfgs"
    self_scaled: bool

    def buffers(self, layout: Layout) -> Declared:
        v.check_dense(layout.real_size, BFGS_LIMIT, "BFGS", "gradtx.lbfgs()")

        def start(_: Any) -> dict:
            return _empty_memory(layout) | {
                "inverse_hessian": jnp.zeros((max(layout.real_size, 1),) * 2, layout.dtype),
                "decrement": jnp.zeros((), layout.dtype),  # g · H g, or 0 before H has learned.
            }

        return {self.name: Memory(start)}

    def learn(self, old: dict, pair: _Secant, vector: Vector) -> tuple[Vector, dict]:
        s, y, g = v.ravel(pair.s), v.ravel(pair.y), v.ravel(vector)
        sy = v.dot([s], [y])
        memory, usable, forget = _screen(old, pair, sy, v.dot([y], [y]), v.dot([s], [g]))

        learned = (old["decrement"] > 0) & ~forget
        growth = jnp.ones_like(sy)
        if self.self_scaled:
            # s · H⁻¹ s / s · y, for a step along H g. Above 1, H was too small.
            slope = v.dot(pair.s, old["gradient"])
            ratio = slope / old["decrement"] * slope / sy
            growth = jnp.where(usable & jnp.isfinite(ratio), jnp.maximum(ratio, 1), 1)
        h = old["inverse_hessian"]
        hy = jnp.where(learned, growth * matmul(h, y), memory["scale"] * y)
        u = jnp.where(usable, s / sy, 0)
        w = jnp.where(usable, (sy + v.dot([y], [hy])) / 2 * u - hy, 0)
        # On a loss that flattens out for ever the estimate would overflow, so it starts afresh.
        fits = jnp.isfinite(4 * (learned * growth * jnp.diag(h).max() + v.peak([u]) * v.peak([w])))
        u, w = jnp.where(fits, u, 0), jnp.where(fits, w, 0)
        learned, usable = learned & fits, usable & fits
        h = jnp.where(learned, growth * h, memory["scale"] * jnp.eye(len(g), dtype=h.dtype))
        h = h + (jnp.outer(u, w) + jnp.outer(w, u))

        direction = matmul(h, g)
        decrement = jnp.where(learned | usable, v.dot([g], [direction]), 0)
        memory |= {"inverse_hessian": h, "decrement": decrement}
        return v.unravel(memory["boost"] * direction, vector), memory


@recipe
def scale_by_bfgs(self_scaled: bool = True) -> Rule:
    """Multiply by the BFGS estimate of the inverse Hessian. Time and state: n², for n ≤ 10,000.

    The `self_scaled` update first enlarges an estimate that the last step showed to be too small,
    which plain BFGS is slow to correct. Needs `params` and a deterministic loss.

    >>> tx = gradtx.chain(gradtx.scale_by_bfgs(), gradtx.scale(-1), gradtx.wolfe_search())
    """
    return Dense(self_scaled)


@recipe
def bfgs(*, self_scaled: bool = True, search: Stage | None = None) -> Transformation:
    """BFGS with a line search, by default `wolfe_search()`. For up to 10,000 parameters.

    >>> result = gradtx.minimize(lambda x: (x - 2) ** 2, 0, method=gradtx.bfgs())
    """
    return chain(
        scale_by_bfgs(self_scaled), scale(-1), wolfe_search() if search is None else search
    )


@recipe
def lbfgs(*, memory_size: Count = 10, search: Stage | None = None) -> Transformation:
    """L-BFGS with a line search, by default `wolfe_search()`. For any number of parameters.

    >>> result = gradtx.minimize(lambda x: (x - 2) ** 2, 0, method=gradtx.lbfgs(memory_size=20))
    """
    return chain(
        scale_by_lbfgs(memory_size), scale(-1), wolfe_search() if search is None else search
    )
