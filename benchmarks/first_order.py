"""Each first-order optimizer beside Optax's: time a step, first call and memory.

Every ratio is gradtx over Optax, so lower is better. "Floor" compares the jitted step with one
in-place addition of the gradient to the parameters and to each buffer. Memory is in
multiples of the parameters' size, ours / Optax's.
"""

import argparse
import itertools

import jax
import jax.numpy as jnp
import optax
from timing import duration, print_machine, race, race_cold, row, table

import gradtx


def resnet_18():
    widths = [64] * 5 + [128] * 4 + [256] * 4 + [512] * 4
    kernels = [(7, 7, 3, 64), *((3, 3, m, n) for m, n in itertools.pairwise(widths))]
    kernels += [(1, 1, n, 2 * n) for n in (64, 128, 256)]
    normalized = [shape for kernel in kernels for shape in (kernel, kernel[-1:], kernel[-1:])]
    return [*normalized, (512, 1000), (1000,)]


TREES = {
    "tiny": [(8, 16), (16,), (16, 2), (2,)],
    "many": [shape for n in range(150) for shape in ((16 + n % 5 * 8, 32), (32,))],
    "resnet": resnet_18(),
    "large": [(2048, 2048), (2048,)] * 4,
    "huge": [(4096, 4096), (4096,)] * 8,
}
NAMES = "sgd adagrad adadelta rmsprop adam adamw nadam amsgrad adamax adabelief lion lamb"
OPTIMIZERS = {name: lambda lib, name=name: getattr(lib, name)(1e-3) for name in NAMES.split()} | {
    "adafactor": lambda lib: lib.adafactor(1e-3),
    "prodigy": lambda lib: (optax.contrib if lib is optax else lib).prodigy(),
    "momentum": lambda lib: lib.sgd(1e-3, 0.9),
    "clip+adamw": lambda lib: lib.chain(
        lib.clip_by_global_norm(1.0), lib.adamw(optax.cosine_decay_schedule(1e-3, 10**6))
    ),
}


def size(tree):
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree))


class Run:
    """Steps one optimizer on a fixed gradient."""

    def __init__(self, lib, make, grads, jit):
        self.lib, self.tx, self.grads = lib, make(lib), grads
        params = jax.tree.map(jnp.cos, grads)
        # Optax's Prodigy keeps the parameters themselves, which cannot be donated twice.
        self.carry = params, jax.tree.map(jnp.copy, self.tx.init(params))
        self.step = jax.jit(self.plain_step, donate_argnums=0) if jit else self.plain_step

    def plain_step(self, carry, grads):
        updates, state = self.tx.update(grads, carry[1], carry[0])
        return self.lib.apply_updates(carry[0], updates), state

    def __call__(self):
        self.carry = self.step(self.carry, self.grads)
        return self.carry

    def memory(self):
        temporary = self.step.lower(self.carry, self.grads).compile().memory_analysis()
        return size(self.carry[1]), temporary.temp_size_in_bytes


def one_pass(grads, buffers):
    """A function that adds the gradient, in place, to as many trees as a step rewrites."""
    add = jax.jit(lambda trees, g: [jax.tree.map(jnp.add, x, g) for x in trees], donate_argnums=0)
    box = [[jax.tree.map(jnp.zeros_like, grads) for _ in range(buffers)]]

    def run():
        box[0] = add(box[0], grads)
        return box[0]

    return run


def compare(make, grads):
    libraries = {"ours": gradtx, "peer": optax}
    jitted = {name: Run(lib, make, grads, True) for name, lib in libraries.items()}
    first = race_cold(jitted, rounds=1 if len(grads) > 100 else 3)
    warm = race(jitted | {"floor": one_pass(grads, size(jitted["ours"].carry) // size(grads))})
    memory = [run.memory() for run in jitted.values()]
    eager = race({name: Run(lib, make, grads, False) for name, lib in libraries.items()}, 3)
    return (
        duration(warm["ours"]),
        f"{warm['ours'] / warm['peer']:.2f}",
        f"{warm['ours'] / warm['floor']:.1f}",
        f"{eager['ours'] / eager['peer']:.2f}",
        f"{first['ours'] / first['peer']:.2f}",
        *(" / ".join(f"{m[i] / size(grads):.2f}" for m in memory) for i in (0, 1)),
    )


def report(tree, names):
    keys = jax.random.split(jax.random.key(0), len(TREES[tree]))
    grads = {f"w{i}": jax.random.normal(keys[i], shape) for i, shape in enumerate(TREES[tree])}
    table(
        f"{tree}: {len(grads)} leaves, {size(grads) // 4:,} weights",
        *("optimizer", "step", "jitted", "floor", "no jit", "first call", "state", "temporary"),
    )
    for name in names:
        row(name, *compare(OPTIMIZERS[name], grads))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trees", nargs="+", choices=TREES, default=["tiny", "many", "large"])
    parser.add_argument("--optimizers", nargs="+", choices=OPTIMIZERS, default=list(OPTIMIZERS))
    options = parser.parse_args()
    print_machine()
    for tree in options.trees:
        report(tree, options.optimizers)


if __name__ == "__main__":
    main()
