"""How a model's leaves are read: in each framework, scanned and unrolled, and overridden."""

import re

import chex
import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import gradtx as gx
from tests.support import updates_for

KEY = jax.random.key(0)


def shapes(tree):
    is_shape = lambda x: isinstance(x, tuple)
    return jax.tree.map(lambda shape: jax.ShapeDtypeStruct(shape, "f4"), tree, is_leaf=is_shape)


def seen(params, tx=None):
    """Each leaf's description, by its path."""
    lines = gx.describe(tx or gx.chain(gx.orthogonalize()), params).splitlines()[:-1]
    views = (re.sub(r"[()]", "", line.split(": ")[1]) for line in lines)
    return dict(zip(gx.extend.Layout(params).paths, views, strict=True))


def roles(params):
    layout = gx.extend.Layout(params)
    return layout.by_path(gx.extend.roles(layout))


def with_role(role, params):
    return [path for path, found in roles(params).items() if found == role]


KERNELS = [  # A layer's name, the shapes of its kernel and bias, its stack, and the right view.
    ("out", (12, 12, 64, 768), (12, 768), (12,), "12 × 768 × 768"),
    ("out", (4, 4, 16, 64), (4, 64), (4,), "4 × 64 × 64"),
    ("out", (8, 32, 512), (512,), (), "256 × 512"),
    ("query", (12, 768, 12, 64), (12, 12, 64), (12,), "12 × 768 × 768"),
    ("query", (512, 8, 128), (8, 128), (), "512 × 1024"),
    ("query", (12, 768, 768), (12, 768), (12,), "12 × 768 × 768"),
    ("qkv", (768, 3, 12, 64), (3, 12, 64), (), "768 × 2304"),
    ("Dense_0", (4, 768, 3072), (4, 3072), (4,), "4 × 768 × 3072"),
    ("Dense_1", (4, 64, 256), (4, 256), (4,), "4 × 64 × 256"),
    ("Dense_1", (64, 8, 8), (64, 8), (64,), "64 × 8 × 8"),
    ("Conv_0", (4, 3, 3, 16, 32), (4, 32), (4,), "4 × 144 × 32"),
    ("Conv_0", (3, 3, 3, 16, 32), (3, 32), (3,), "3 × 144 × 32"),
    ("Conv_0", (3, 3, 3, 16, 32), (32,), (), "432 × 32"),
    ("Conv_0", (3, 32, 64), (64,), (), "96 × 64"),
    ("patch_embed", (16, 16, 3, 768), (768,), (), "768 × 768"),
    ("experts", (4, 6, 32, 64), (4, 6, 64), (4,), "24 × 32 × 64"),
]


@pytest.mark.parametrize(("name", "kernel", "bias", "stack", "view"), KERNELS)
def test_a_bias_or_a_norm_shows_the_stack(name, kernel, bias, stack, view):
    biased = {name: {"kernel": kernel, "bias": bias}}
    normed = {name: {"kernel": kernel}, "LayerNorm_0": {"scale": (*stack, 5)}}
    for block in biased, normed:
        found = seen(shapes({"block": block, "final_norm": {"scale": (5,)}}))
        assert found.pop(f"/block/{name}/kernel") == view
        assert set(found.values()) == {"entry by entry"}


def test_equinox_modules_are_read_by_their_types():
    def layers(key, bias):
        return [
            eqx.nn.Conv2d(3, 6, 5, use_bias=bias, key=key),
            eqx.nn.Conv1d(16, 32, 9, use_bias=bias, key=key),
            eqx.nn.Linear(8, 4, use_bias=bias, key=key),
            eqx.nn.Embedding(30, 8, key=key),
            eqx.nn.RMSNorm(8, use_bias=bias),
        ]

    for bias in True, False:
        views = ["6 × 75", "32 × 144", "4 × 8", "30 × 8; an embedding"]
        stacked = eqx.filter_vmap(layers)(jax.random.split(KEY, 2), bias)
        for model, stack in (layers(KEY, bias), ""), (stacked, "2 × "):
            found = seen(eqx.filter(model, eqx.is_array))
            assert [found[f"/{i}/weight"] for i in range(4)] == [stack + x for x in views]
            assert found["/4/weight"] == "entry by entry"


class Block(nn.Module):
    bias: bool

    @nn.compact
    def __call__(self, x, _):
        x += nn.MultiHeadAttention(2, use_bias=self.bias)(nn.LayerNorm(use_bias=self.bias)(x))
        x += nn.Conv(8, (3,), use_bias=self.bias)(x) * self.param("damp", nn.initializers.ones, 8)
        return x + nn.Dense(8, use_bias=self.bias)(nn.Dense(32, use_bias=self.bias)(x)), None


@pytest.mark.parametrize(
    ("method", "bias"), [(gx.muon, False), (gx.soap, True), (gx.kl_shampoo, True)]
)
@pytest.mark.slow
def test_a_scanned_model_gets_the_updates_of_the_unrolled_one(method, bias, x64):
    scanned = nn.scan(Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=2)
    params = jax.eval_shape(scanned(bias).init, KEY, jnp.ones((1, 5, 8)), None)
    params, rng = jax.tree.map(lambda x: np.ones(x.shape), params), np.random.default_rng(0)
    gradients = jax.tree.map(lambda x: rng.normal(size=(3, *x.shape)), params)
    gradients = jax.tree.map(lambda x: np.stack([x[:, 0], 100 * x[:, 1]], 1), gradients)
    unrolled = lambda tree, axis: [jax.tree.map(lambda x: x.take(i, axis), tree) for i in (0, 1)]  # noqa: B023
    chex.assert_trees_all_close(
        unrolled(updates_for(method(1), gradients, params), 1),
        updates_for(method(1), unrolled(gradients, 1), unrolled(params, 0)),
        atol=1e-7,
    )


@pytest.mark.parametrize("method", [gx.muon, gx.normuon, gx.kl_shampoo])
def test_a_transposed_layout_gets_the_transposed_update(method, x64):
    rng = np.random.default_rng(0)
    kernel, bias = rng.normal(size=(4, 3, 2, 5)), rng.normal(size=(4, 5))
    run = lambda tree: updates_for(method(1), tree, jax.tree.map(lambda x: x[0], tree))
    flax = run({"kernel": kernel, "bias": bias})
    equinox = run({"weight": kernel.swapaxes(1, 3), "bias": bias[..., None]})
    np.testing.assert_allclose(equinox["weight"].swapaxes(1, 3), flax["kernel"], atol=1e-7)
    np.testing.assert_allclose(equinox["bias"][..., 0], flax["bias"], atol=1e-7)


def test_nnx_is_read_alike_with_and_without_its_boxes():
    class Model(nnx.Module):
        def __init__(self, rngs):
            attention = lambda rngs: nnx.MultiHeadAttention(2, 8, decode=False, rngs=rngs)
            self.tokens = nnx.Embed(20, 8, rngs=rngs)
            self.blocks = nnx.vmap(attention)(rngs.split(2))
            self.last = nnx.Linear(8, 20, rngs=rngs)

    state = nnx.state(nnx.eval_shape(lambda: Model(nnx.Rngs(0))))
    found = seen(state)
    assert found == seen(nnx.to_pure_dict(state))
    assert found["/blocks/out/kernel"] == found["/blocks/key/kernel"] == "2 × 8 × 8"
    assert found["/blocks/key/bias"] == "entry by entry"
    assert (with_role("embedding", state), with_role("head", state)) == (
        ["/tokens/embedding"],
        ["/last/kernel"],
    )


@pytest.mark.parametrize("vocabulary", [50, 64, 16])
def test_a_head_is_told_from_a_hidden_layer_of_its_size(vocabulary):
    dense = lambda m, n: {"kernel": (m, n), "bias": (n,)}
    hidden = {f"Dense_{i}": dense(*(16, 64)[:: -1 if i % 2 else 1]) for i in range(10)}
    flat = hidden | {"Embed_0": {"embedding": (vocabulary, 16)}}
    nested = {"Block_0": hidden, "Embed_0": flat["Embed_0"]}
    assert with_role("head", shapes(flat)) == with_role("head", shapes(nested)) == []
    for tied, name in (flat, "Dense_10"), (nested, "Dense_0"), (nested, "to_vocabulary"):
        untied = shapes(tied | {name: dense(16, vocabulary)})
        assert with_role("head", untied) == [f"/{name}/kernel"]


def test_plain_dicts_and_flat_pytorch_names():
    plain = {"wte": (50, 8), "layer": {"w": (2, 8, 16), "b": (2, 16)}, "a": (8, 4), "b": (4, 8)}
    assert list(seen(shapes(plain)).values()) == [
        *("8 × 4", "4 × 8", "entry by entry", "2 × 8 × 16", "50 × 8; an embedding")
    ]
    torch = {
        "model.conv1.weight": (32, 80, 3),
        "model.embed_tokens.weight": (50, 32),
        "model.layers.0.mlp.c_fc.weight": (32, 128),
        "model.layers.0.mlp.c_fc.bias": (128,),
        "model.layers.0.mlp.experts.up.weight": (6, 64, 32),
        "model.layers.0.relative_attention_bias.weight": (32, 4),
        "proj_out.weight": (50, 32),
    }
    assert list(seen(shapes(torch)).values()) == [
        *("32 × 240", "50 × 32; an embedding", "entry by entry", "32 × 128", "6 × 64 × 32"),
        *("entry by entry", "50 × 32; a head"),
    ]
    assert gx.extend.matrix_axes(gx.extend.Layout(shapes(torch)))[3] == ((0,), (1,))


def test_short_names_pair_each_bias_with_its_weight():
    matrices = {"w1": (4, 16, 64), "W_out": (4, 2, 8, 16), "fc_w": (4, 4, 16), "wq": (4, 16, 2, 8)}
    vectors = {"b1": (4, 64), "b_out": (4, 16), "fc_b": (4, 16), "bq": (4, 2, 8), "ln1_g": (4, 16)}
    assert seen(shapes(matrices | vectors)) == {
        "/w1": "4 × 16 × 64",
        "/W_out": "4 × 16 × 16",
        "/fc_w": "4 × 4 × 16",
        "/wq": "4 × 16 × 16",
    } | {f"/{name}": "entry by entry" for name in vectors}


def test_a_layers_name_alone_rules_out_a_reading():
    params = {"Dense_0": {"kernel": (4, 768, 3072)}, "attn": {"kv": {"w": (2, 4, 256, 32)}}}
    assert list(seen(shapes(params)).values()) == ["4 × 768 × 3072", "8 × 256 × 32"]


MODEL = {"embed": (20, 4), "hidden": {"kernel": (2, 4, 6), "bias": (2, 6)}, "lm_head": (4, 20)}


def test_muon_steps_embeddings_heads_and_stacked_vectors_entry_by_entry():
    rng = np.random.default_rng(0)
    gradients = jax.tree.map(lambda x: rng.normal(size=(1, *x.shape)), shapes(MODEL))
    steps = updates_for(gx.muon(1), gradients, jax.tree.map(lambda x: 0 * x[0], gradients))
    is_sign = jax.tree.map(lambda x: bool(np.ptp(abs(x)) < 1e-4), steps)
    assert is_sign == {"embed": True, "hidden": {"kernel": False, "bias": True}, "lm_head": True}


def test_one_leaf_can_be_overridden():
    params = shapes(MODEL)
    default = seen(params, gx.muon(1))
    for choice, change in [
        ({"embed": "matrix"}, {"/embed": "20 × 4"}),
        ({"hidden": {"kernel": False}}, {"/hidden/kernel": "entry by entry"}),
        ({"hidden": {"kernel": gx.Matrix(rows=2)}}, {"/hidden/kernel": "8 × 6"}),
        ({"hidden": "shape"}, {"/hidden/bias": "2 × 6"}),
        ({"hidden": True}, {}),
    ]:
        assert seen(params, gx.muon(1, matrices=choice)) == default | change
    with pytest.raises(ValueError, match="they have no 'embd'"):
        gx.muon(1, matrices={"embd": False}).init(params)
    with pytest.raises(TypeError, match="not 'embeding'"):
        gx.muon(1, matrices={"embed": "embeding"}).init(params)


def test_describe_sees_through_optaxs_wrappers():
    params, tx = shapes(MODEL), gx.muon(0.1)
    expected = seen(params, tx)
    assert expected["/hidden/kernel"] == "2 × 4 × 6"
    for wrapped in [
        optax.chain(optax.clip(1.0), tx),
        gx.chain(optax.chain(optax.clip(1.0), tx)),
        optax.MultiSteps(tx, 2),
        optax.inject_hyperparams(gx.muon)(0.1),
    ]:
        assert seen(params, wrapped) == seen(params, wrapped) == expected
    labels = {"embed": "a", "hidden": "b", "lm_head": "c"}
    parts = optax.partition({"a": gx.soap(1), "b": tx, "c": optax.adam(1)}, labels)
    changed = {"/embed": "20 × 4; an embedding", "/lm_head": "entry by entry"}
    assert seen(params, parts) == expected | changed
