"""A short run of every method, shared by the tests of checkpoints and the processes they start.

`python -m tests.saved_runs resume FOLDER` goes on from the checkpoints in FOLDER.
`python -m tests.saved_runs train FOLDER` trains, saving as it goes, until it is killed or done.
`python -m tests.saved_runs record FILE` writes the states of a new format.
"""

import sys
from pathlib import Path

import flax.serialization
import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp

from tests.catalogue import CATALOGUE, bowl
from tests.support import OPTIMIZERS, step_on

METHODS = [*OPTIMIZERS, *"soap shampoo muon bfgs lbfgs newton newton_cg".split()]
METHODS += [
    "in_bfloat16",
    "skip_nonfinite",
    "track_sharpness",
    "proximal_gradient",
    "prox_group_lasso",
    *"kl_shampoo adafactor normuon prodigy".split(),
    *"in_8bit groups average_params schedule_free_adamw".split(),
]


def loss(params):
    return bowl(params) + jnp.cosh(params["w"] @ params["w"].T / 4).sum()


def begin(name):
    """The compiled step, and the parameters and state that it starts from."""
    tx = CATALOGUE[name]()
    params = {
        "w": jnp.array([[0.5, -0.3], [1.5, 2.0]]),
        "b": jnp.bfloat16([2, 0.25]),
        "n": jnp.int32(3),
    }
    step = step_on(loss, tx)
    as_dict = lambda params, state: {"params": params, "state": state}
    return jax.jit(lambda run: as_dict(*step(**run))), as_dict(params, tx.init(params))


def resume(folder):
    with ocp.StandardCheckpointer() as checkpointer:
        for name in METHODS:
            step, fresh = begin(name)
            by_flax = flax.serialization.from_bytes(fresh, (folder / f"{name}.saved").read_bytes())
            ends = [step(by_flax), step(checkpointer.restore(folder / name, fresh))]
            (folder / f"{name}.resumed").write_bytes(flax.serialization.to_bytes(ends))


def train(folder, steps=12):
    step, run = begin("soap")
    with ocp.CheckpointManager(folder) as manager:
        if manager.latest_step() is not None:
            run = manager.restore(manager.latest_step(), args=ocp.args.StandardRestore(run))
        while run["state"]["count"] < steps:
            run = step(run)
            manager.save(int(run["state"]["count"]), args=ocp.args.StandardSave(run))
            print("step", run["state"]["count"], flush=True)
    return run


def record(file):
    saved = {}
    for name in METHODS:
        step, run = begin(name)
        run = step(step(run))
        saved[name] = {"run": run, "next": step(run)["params"]}
    file.write_bytes(flax.serialization.to_bytes(saved))


if __name__ == "__main__":
    {"resume": resume, "train": train, "record": record}[sys.argv[1]](Path(sys.argv[2]))
