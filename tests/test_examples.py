"""The examples run, and show what they say they show."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy


def numbers(example, pattern, *options):
    script = Path(__file__).parent.parent / "examples" / example
    printed = subprocess.check_output([sys.executable, script, *options], text=True, timeout=400)
    return [float(x) for x in re.findall(pattern, printed)]


@pytest.mark.slow
def test_mnist():
    ours, theirs = numbers("mnist.py", r"accuracy ([\d.]+)%", "--epochs=2")
    assert ours > 85 and theirs > 85


@pytest.mark.slow
def test_bfgs_improves_on_adam():
    after_adam, after_bfgs = numbers("poisson.py", r"error (\S+)")
    assert after_bfgs < after_adam / 30


@pytest.mark.slow
def test_gradients_tune_as_well_as_a_sweep():
    one_penalty, twenty, swept_rate, learned_rate = numbers(
        "model_selection.py", r"validation (\S+),"
    )
    assert twenty < one_penalty and learned_rate < 1.02 * swept_rate


@pytest.mark.slow
def test_two_processes_agree_with_one():
    two, one = (numbers("two_processes.py", r"loss: (\S+)", f"--processes={n}") for n in (2, 1))
    assert two == pytest.approx(one, 1e-3) and two[0] < 0.5


@pytest.mark.slow
def test_fine_tuning_a_model_from_a_folder(tmp_path):
    rng, letters = np.random.default_rng(0), "abcdefgh"
    shapes = {
        "attn.c_attn": (8, 24),
        "attn.c_proj": (8, 8),
        "mlp.c_fc": (8, 32),
        "mlp.c_proj": (32, 8),
    }
    weights = {"wte.weight": rng.normal(size=(8, 8)), "wpe.weight": np.zeros((16, 8))}
    for name, shape in shapes.items():
        weights[f"h.0.{name}.weight"] = rng.normal(0, 0.2, shape)
        weights[f"h.0.{name}.bias"] = np.zeros(shape[1])
    for name in "h.0.ln_1", "h.0.ln_2", "ln_f":
        weights |= {f"{name}.weight": np.ones(8), f"{name}.bias": np.zeros(8)}
    safetensors.numpy.save_file(weights, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"n_layer": 1, "n_head": 2}))
    model = {"type": "BPE", "vocab": {x: i for i, x in enumerate(letters)}, "merges": []}
    (tmp_path / "tokenizer.json").write_text(json.dumps({"version": "1.0", "model": model}))
    (tmp_path / "text").write_text(100 * letters)
    options = f"--model={tmp_path}", f"--text={tmp_path}/text", f"--checkpoint={tmp_path}/saved"
    before, after = numbers(
        "finetune.py", r"loss \w+: (\S+)", *options, "--context=16", "--rate=0.02"
    )
    assert after < before / 4
