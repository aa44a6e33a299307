"""What 8-bit state, groups and schedule-free AdamW cost and give, beside Optax."""

import argparse
import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from tasks import TASKS, ScannedTransformer, cross_entropy, trainer
from timing import duration, print_machine, race, row, table

import gradtx

# The settings that `time_to_target.py` finds for AdamW.
TUNED = {
    "transformer": {"rate": 0.01, "b1": 0.5, "b2": 0.95, "weight_decay": 0.03},
    "scanned": {"rate": 0.005, "b1": 0.8, "b2": 0.95, "weight_decay": 0.2},
}


def stepper(tx, params, gradient, data):
    """A function that makes one step in place, and the step's compiled program."""

    def step(carry, data):
        updates, state = tx.update(gradient(carry[0], data), carry[1], carry[0])
        return optax.apply_updates(carry[0], updates), state

    box = [(jax.tree.map(jnp.copy, params), tx.init(params))]
    program = jax.jit(step, donate_argnums=0).lower(box[0], data).compile()

    def run():
        box[0] = program(box[0], data)
        return box[0]

    return run, program


def costs():
    model, tokens = ScannedTransformer(256, 4), jnp.arange(8 * 65).reshape(8, 65) % 128
    params = jax.jit(model.init)(jax.random.key(0), tokens[:, 1:])
    gradient = jax.grad(lambda p, x: cross_entropy(model.apply(p, x[:, :-1]), x[:, 1:]).mean())
    weights, adamw = optax.tree.size(params), gradtx.adamw(1e-3)
    labels = jax.tree.map_with_path(lambda path, _: path[-1].key, params)
    members = lambda lib, frozen: {
        "embedding": frozen,
        "kernel": lib.adamw(1e-3),
        "scale": lib.adam(1e-2),
        "bias": lib.adam(1e-2),
    }
    by_pattern = {f"*/{name}": tx for name, tx in members(gradtx, gradtx.freeze()).items()}
    contestants = {
        "optax.adamw": optax.adamw(1e-3),
        "adamw": adamw,
        "in_8bit(adamw)": gradtx.in_8bit(adamw),
        "optax.partition": optax.partition(members(optax, optax.set_to_zero()), labels),
        "groups": gradtx.groups(by_pattern),
        "optax's schedule-free": optax.contrib.schedule_free_adamw(1e-3),
        "schedule_free_adamw": gradtx.schedule_free_adamw(1e-3),
    }
    given = jax.jit(gradient)(params, tokens)
    alone = {k: stepper(tx, params, lambda _, g: g, given) for k, tx in contestants.items()}
    updates = race({name: run for name, (run, _) in alone.items()})
    steps = race({k: stepper(tx, params, gradient, tokens)[0] for k, tx in contestants.items()}, 15)
    columns = "state", "with bfloat16 weights", "temporary", "an update", "a training step"
    table(f"{weights:,} weights and 512 tokens. Memory is in bytes a weight", "optimizer", *columns)
    for name, tx in contestants.items():
        sizes = [
            gradtx.state_bytes(tx, optax.tree.cast(params, x)) for x in ("float32", "bfloat16")
        ]
        sizes.append(alone[name][1].memory_analysis().temp_size_in_bytes)
        row(
            name,
            *(f"{x / weights:.2f}" for x in sizes),
            *map(duration, (updates[name], steps[name])),
        )


def losses_in_8bit():
    table("The final held-out loss of three seeds", "task", "adamw", "in_8bit(adamw)")
    for title, settings in TUNED.items():
        task, cells = TASKS[title](), []
        for store in gradtx.chain, gradtx.in_8bit:
            run, final_loss = trainer(
                task, lambda *a, store=store, **k: store(gradtx.adamw(*a, **k))
            )
            losses = [final_loss(run(task.steps, seed, **settings)) for seed in range(3)]
            cells.append(", ".join(f"{x:.3f}" for x in losses))
        row(title, *cells)


def pretrained(steps=60):
    """`examples/finetune.py` in full, with three orders of the examples."""
    example = runpy.run_path(Path(__file__).parent.parent / "examples/finetune.py")
    folder, text = example["model_folder"]("distilbert/distilgpt2"), example["PYTHON_HELP"]
    train, held_out = example["windows_of"](text, folder, 64)
    model = example["GPT2"](folder, 0, nnx.Rngs(0))
    adamw = gradtx.adamw(optax.warmup_cosine_decay_schedule(0, 1e-4, steps // 10, steps))
    options = {"batch_size": 4, "steps": steps, "held_out": held_out, "progress": False}
    table("The final held-out loss of three seeds", "task", "adamw", "in_8bit(adamw)")
    cells = []
    for store in gradtx.chain, gradtx.in_8bit:
        tx = gradtx.chain(gradtx.clip_by_global_norm(1.0), store(adamw))
        runs = (gradtx.fit(example["loss"], model, train, tx, seed=x, **options) for x in range(3))
        cells.append(", ".join(f"{run.held_out_loss:.3f}" for run in runs))
    row("DistilGPT2", *cells)


def stopping_times(stops=(100, 300, 600)):
    task = TASKS["transformer"]()
    train, held_out = jax.device_put((task.train, task.held_out))

    def loss(params, data, key):
        inputs, targets = task.sample(data, key)
        return task.error(task.model.apply(params, inputs), targets).mean()

    keys = jax.random.split(jax.random.key(99), 32)
    evaluate = jax.jit(lambda p: jax.lax.map(lambda key: loss(p, held_out, key), keys).mean())
    start = task.model.init(jax.random.key(0), task.sample(train, keys[0])[0])
    table("Schedule-free AdamW's held-out loss at these steps", "library", "weights", *stops)
    for dtype in "float32", "bfloat16":
        for library in gradtx, optax.contrib:
            tx = library.schedule_free_adamw(0.01, warmup_steps=30, b2=0.95)

            def step(t, carry, tx=tx):
                grads = jax.grad(loss)(carry[0], train, jax.random.key(t))
                updates, state = tx.update(grads, carry[1], carry[0])
                return optax.apply_updates(carry[0], updates), state

            params, losses = optax.tree.cast(start, dtype), []
            advance = jax.jit(lambda carry, *ends, step=step: jax.lax.fori_loop(*ends, step, carry))
            carry = params, tx.init(params)
            for ends in zip((0, *stops), stops, strict=False):
                carry = advance(carry, *np.int32(ends))
                losses.append(f"{evaluate(gradtx.eval_params(carry[1], carry[0])):.3f}")
            row(library.__name__, dtype, *losses)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (costs, losses_in_8bit, pretrained, stopping_times)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    print_machine()
    for name in parser.parse_args().parts:
        parts[name]()
