"""Train one Flax model in two processes joined by `jax.distributed` on this machine.

Each process holds half of every batch, half of every matrix and half of the optimizer's state.
"""

import argparse
import socket
import subprocess
import sys

import flax.linen as nn
import jax
import numpy as np
import optax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from sklearn.datasets import load_digits

import gradtx


def train():
    mesh = jax.make_mesh((jax.device_count(),), ("devices",), (AxisType.Auto,))

    def shard(x, *spec):
        return jax.make_array_from_callback(x.shape, NamedSharding(mesh, P(*spec)), x.__getitem__)

    images, labels = load_digits(return_X_y=True)
    model, images = nn.Sequential([nn.Dense(32), nn.gelu, nn.Dense(10)]), np.float32(images / 16)
    tx = gradtx.chain(gradtx.clip_by_global_norm(1.0), gradtx.adamw(0.01))
    params = jax.device_get(model.init(jax.random.key(0), images[:1]))
    params = jax.tree.map(lambda x: shard(x, "devices"), params)
    state = jax.jit(tx.init)(params)

    @jax.jit(donate_argnums=(0, 1))
    def step(params, state, x, y):
        cross_entropy = optax.softmax_cross_entropy_with_integer_labels
        value, grads = jax.value_and_grad(lambda p: cross_entropy(model.apply(p, x), y).mean())(
            params
        )
        updates, state = tx.update(grads, state, params)
        return gradtx.apply_updates(params, updates), state, value

    for rows in np.random.default_rng(0).integers(0, len(labels), (100, 64)):
        batch = shard(images[rows], "devices"), shard(labels[rows], "devices")
        params, state, value = jax.block_until_ready(step(params, state, *batch))
    return float(value)


def launch(count):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = sys.executable, __file__, f"--processes={count}", f"--port={port}"
    workers = [subprocess.Popen([*command, f"--index={i}"]) for i in range(count)]
    try:
        return any(worker.wait(timeout=300) for worker in workers)
    finally:
        for worker in workers:
            worker.kill()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--index", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--port", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.index is None:
        sys.exit(launch(options.processes))
    jax.config.update("jax_platforms", "cpu")
    address = f"127.0.0.1:{options.port}"
    jax.distributed.initialize(
        address, options.processes, options.index, coordinator_bind_address=address
    )
    loss = train()
    if options.index == 0:
        print(f"processes: {jax.process_count()}, final loss: {loss:.6f}")
