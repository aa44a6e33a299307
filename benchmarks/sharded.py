"""Sharded steps beside Optax's, or with --compile-only a 7-billion-parameter transformer.

Both use simulated CPU devices. The second compiles from shapes alone and runs nothing.
"""

import argparse
import collections
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from timing import duration, print_machine, race, row, table

import gradtx


def step_of(tx):
    def step(carry, scales):
        params, state = carry
        updates, state = tx.update(jax.tree.map(jnp.multiply, scales, params), state, params)
        return optax.apply_updates(params, updates), state

    return jax.jit(step, donate_argnums=0)


def timed(mesh):
    sharding = NamedSharding(mesh, P(None, "devices"))
    scales = [
        jax.device_put(jax.random.uniform(jax.random.key(i), (1024, 512)), sharding)
        for i in range(8)
    ]
    by_hand = lambda x: NamedSharding(
        mesh, P(*[None] * (x.ndim - 1), "devices") if x.ndim > 1 else P()
    )
    recipes = {
        "adamw": lambda lib: lib.adamw(1e-3),
        "scale_by_lbfgs": lambda lib: lib.chain(lib.scale_by_lbfgs(10), lib.scale(-0.01)),
    }

    def stepper(lib, tx):
        params, step = jax.tree.map(jnp.ones_like, scales), step_of(tx)
        state = jax.jit(tx.init)(params)
        box = [
            (params, jax.device_put(state, jax.tree.map(by_hand, state)) if lib is optax else state)
        ]

        def run():
            box[0] = jax.block_until_ready(step(box[0], scales))

        return run

    table(
        "4 million weights on 4 devices",
        "method",
        "step",
        "over Optax with its state placed by hand",
    )
    for name, build in recipes.items():
        times = race({lib: stepper(lib, build(lib)) for lib in (gradtx, optax)}, rounds=6)
        row(name, duration(times[gradtx]), f"{times[gradtx] / times[optax]:.2f}")


def compiled_only(mesh, layers=32, width=4096, hidden=11_008, vocabulary=32_000):
    def leaf(*shape):
        spec = P(*[None] * (len(shape) - 1), "devices")
        return jax.ShapeDtypeStruct(shape, jnp.float32, sharding=NamedSharding(mesh, spec))

    params = {name: leaf(layers, width, width) for name in "qkvo"}
    params |= {"up": leaf(layers, width, hidden), "gate": leaf(layers, width, hidden)}
    params |= {"down": leaf(layers, hidden, width), "norms": leaf(2 * layers * width)}
    params |= {"embed": leaf(vocabulary, width), "head": leaf(width, vocabulary)}
    count = sum(x.size for x in params.values())
    columns = "method", "state", "temporary", "collectives: number, and size of their results"
    table(f"{count / 1e9:.1f} billion parameters on 64 devices, for each device", *columns)
    for method in gradtx.adamw, gradtx.muon, gradtx.kl_shampoo, gradtx.soap:
        tx = method(1e-3)
        shardings = jax.jit(tx.init).lower(params).compile().output_shardings
        placed = lambda x, sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)
        state = jax.tree.map(placed, jax.eval_shape(tx.init, params), shardings)
        size = sum(
            np.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize
            for x in jax.tree.leaves(state)
        )
        program = step_of(tx).lower((params, state), params).compile()
        found = collections.defaultdict(list)
        pattern = r"= (.*) (all-gather|all-reduce|all-to-all|reduce-scatter|collective-permute)\("
        for result, kind in re.findall(pattern, program.as_text()):
            shapes = re.findall(r"\[([\d,]+)\]", result)
            found[kind].append(sum(4 * np.prod(list(map(int, s.split(",")))) for s in shapes))
        text = "; ".join(f"{len(v)} {kind}, {sum(v) / 1e9:.2f} GB" for kind, v in found.items())
        temporary = program.memory_analysis().temp_size_in_bytes
        row(
            repr(tx).split("(")[0],
            f"{size / 1e9:.2f} GB",
            f"{temporary / 1e9:.1f} GB",
            text or "none",
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compile-only", action="store_true")
    compile_only = parser.parse_args().compile_only
    jax.config.update("jax_num_cpu_devices", 64 if compile_only else 4)
    print_machine()
    devices = jax.devices("cpu")
    mesh = jax.make_mesh((len(devices),), ("devices",), (AxisType.Auto,), devices=devices)
    with jax.set_mesh(mesh):
        (compiled_only if compile_only else timed)(mesh)
