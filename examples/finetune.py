"""Fine-tune DistilGPT2 on a text, by LoRA or in full with 8-bit state.

It needs the `finetune` extra. Run the same command again to go on after it was stopped. The default
takes a few minutes on two cores.
"""

import argparse
import json
import pydoc_data.topics
from pathlib import Path

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import optax
import safetensors.numpy
import tokenizers
from flax import nnx

import gradtx

PYTHON_HELP = "\n".join(pydoc_data.topics.topics.values())


class Dense(nnx.Module):
    """A pretrained layer, plus a product of two thin matrices that starts at zero, if asked for."""

    def __init__(self, weights, name, rank, rngs):
        self.kernel = nnx.Param(weights[f"{name}.weight"])
        self.bias = nnx.Param(weights[f"{name}.bias"])
        inputs, outputs = self.kernel.shape
        self.lora = nnx.LoRA(inputs, rank, outputs, rngs=rngs) if rank else None

    def __call__(self, x):
        return x @ self.kernel + self.bias + (self.lora(x) if self.lora else 0)


class Norm(nnx.Module):
    def __init__(self, weights, name):
        self.scale = nnx.Param(weights[f"{name}.weight"])
        self.bias = nnx.Param(weights[f"{name}.bias"])

    def __call__(self, x):
        return jax.nn.standardize(x, epsilon=1e-5) * self.scale + self.bias


class Block(nnx.Module):
    def __init__(self, weights, name, heads, rank, rngs):
        dense = lambda part: Dense(weights, f"{name}.{part}", rank, rngs)
        self.norm_1, self.norm_2 = Norm(weights, f"{name}.ln_1"), Norm(weights, f"{name}.ln_2")
        self.qkv, self.out = dense("attn.c_attn"), dense("attn.c_proj")
        self.up, self.down = dense("mlp.c_fc"), dense("mlp.c_proj")
        self.dropout, self.heads = nnx.Dropout(0.1, rngs=rngs), heads

    def __call__(self, x):
        qkv = self.qkv(self.norm_1(x)).reshape(*x.shape[:2], 3, self.heads, -1)
        attended = jax.nn.dot_product_attention(*jnp.unstack(qkv, axis=2), is_causal=True)
        x += self.dropout(self.out(attended.reshape(x.shape)))
        return x + self.dropout(self.down(nnx.gelu(self.up(self.norm_2(x)))))


class GPT2(nnx.Module):
    def __init__(self, folder, rank, rngs):
        config = json.loads((folder / "config.json").read_text())
        stored = safetensors.numpy.load_file(folder / "model.safetensors")
        weights = {k.removeprefix("transformer."): jnp.float32(x) for k, x in stored.items()}
        self.wte, self.wpe = nnx.Param(weights["wte.weight"]), nnx.Param(weights["wpe.weight"])
        names = [f"h.{number}" for number in range(config["n_layer"])]
        self.blocks = nnx.List([Block(weights, x, config["n_head"], rank, rngs) for x in names])
        self.norm = Norm(weights, "ln_f")

    def __call__(self, tokens):
        x = self.wte[tokens] + self.wpe[: tokens.shape[1]]
        for block in self.blocks:
            x = block(x)
        return self.norm(x) @ self.wte[...].T


def loss(model, windows):
    logits = model(windows[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, windows[:, 1:]).mean()


def model_folder(name):
    if Path(name).is_dir():
        return Path(name)
    files = ["config.json", "model.safetensors", "tokenizer.json"]
    return Path(huggingface_hub.snapshot_download(name, allow_patterns=files))


def windows_of(text, folder, context):
    """Windows of tokens to train on, and up to 32 from all over the text that are held out."""
    tokenizer = tokenizers.Tokenizer.from_file(folder / "tokenizer.json").compile()
    tokens = np.array(tokenizer.encode(text).ids)
    count = len(tokens) // (context + 1)
    if count < 10:
        raise SystemExit(f"The text has {len(tokens)} tokens, and needs {10 * (context + 1)}.")
    windows = tokens[: count * (context + 1)].reshape(count, -1)
    is_held_out = np.arange(count) % max(10, -(-count // 32)) == 5
    return windows[~is_held_out], windows[is_held_out]


def optimizer(method, rate, steps):
    schedule = optax.warmup_cosine_decay_schedule(0, rate, steps // 10, max(steps, 1))
    adamw = gradtx.adamw(schedule)
    if method == "lora":
        adamw = gradtx.groups({"*/lora/*": adamw, "*": gradtx.freeze()})
    return gradtx.chain(
        gradtx.clip_by_global_norm(1.0), gradtx.in_8bit(adamw) if method == "full" else adamw
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name, or a folder")
    parser.add_argument("--text", type=Path, help="by default, the help that ships with Python")
    parser.add_argument("--method", choices=["lora", "full"], default="lora")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--context", type=int, default=64, help="in tokens")
    parser.add_argument("--rate", type=float, help="by default 2e-3 for LoRA and 1e-4 in full")
    parser.add_argument("--checkpoint", type=Path, help="by default finetune-METHOD")
    options = parser.parse_args()

    folder, is_lora = model_folder(options.model), options.method == "lora"
    text = options.text.read_text("utf-8") if options.text else PYTHON_HELP
    train, held_out = windows_of(text, folder, options.context)
    model = GPT2(folder, 8 * is_lora, nnx.Rngs(0))
    if options.context > len(model.wpe):
        raise SystemExit(f"This model's context is at most {len(model.wpe)} tokens.")
    tx = optimizer(options.method, options.rate or (2e-3 if is_lora else 1e-4), options.steps)

    params = nnx.state(model, nnx.Param)
    weights, state = optax.tree.size(params), gradtx.state_bytes(tx, params)
    print(f"{weights:,} weights, and {state / 1e6:.1f} MB of optimizer state")
    settings = {"batch_size": options.batch_size, "held_out": held_out}
    before = gradtx.fit(loss, model, train, tx, steps=0, progress=False, **settings)
    print(f"held-out loss before: {before.held_out_loss:.4f}", flush=True)
    checkpoint = options.checkpoint or f"finetune-{options.method}"
    after = gradtx.fit(
        loss, model, train, tx, steps=options.steps, checkpoint=checkpoint, **settings
    )
    print(f"held-out loss after: {after.held_out_loss:.4f} ({after.status}, saved in {checkpoint})")


if __name__ == "__main__":
    main()
