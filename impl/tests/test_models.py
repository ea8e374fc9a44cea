"""The models: their parts, their tuned operations, the cache and greedy decoding."""

import math
from dataclasses import replace

import numpy as np
import pytest

from redkey_impl.fast_ops import FastOps
from redkey_impl.models import tiny_model
from redkey_impl.ops import Ops
from redkey_impl.weights import designed_weights, shapes
from redkey_spec.configs.config import LAYOUTS
from redkey_spec.configs.counts import count
from redkey_spec.configs.presets import FAMILIES, PRESETS, preset, tiny
from redkey_spec.errors import UsageError

HEADS = [
    tiny(family, task=task, labels=("a", "b", "c") * (task != "answer"))
    for family in ("bert", "gpt2")
    for task in ("classify", "tag", "answer")
]


def tokens(*shape):
    return np.random.default_rng(0).integers(4, 96, shape)


@pytest.mark.parametrize("config", [*map(preset, PRESETS), *map(tiny, FAMILIES), *HEADS])
def test_the_real_shapes_add_up_to_the_formula(config):
    assert sum(map(math.prod, shapes(config).values())) == count(config)


@pytest.mark.parametrize(
    ("family", "maps"),
    [
        ("bert", {"encoder.0.attention": ((5, 5), 25)}),
        ("gpt2", {"decoder.0.attention": ((5, 5), 15)}),
        (
            "t5",
            {
                "encoder.0.attention": ((2, 2), 4),
                "decoder.0.attention": ((5, 5), 15),
                "decoder.0.cross": ((5, 2), 10),
            },
        ),
    ],
)
def test_each_family_has_its_own_attentions_and_no_other(family, maps):
    trace = {}
    inputs = (tokens(1, 2), tokens(1, 5)) if family == "t5" else (tokens(1, 5),)
    tiny_model(family, layers=1).forward(*inputs, trace=trace)
    found = {name: value[0, 0] for name, value in trace.items() if value.ndim == 4}
    assert {name: (a.shape, np.count_nonzero(a)) for name, a in found.items()} == maps


def test_gpt1_normalises_after_each_sublayer_and_gpt2_before():
    def last_layer_is_normalised(family):
        model, trace = tiny_model(family, layers=1), {}
        model.forward(tokens(1, 5), trace=trace)
        gain, bias = (model.weights[f"decoder.0.feed_forward.norm.{k}"] for k in ("gain", "bias"))
        return np.allclose(((trace["decoder.0"] - bias) / gain).std(axis=-1), 1, atol=1e-4)

    assert last_layer_is_normalised("gpt1")
    assert not last_layer_is_normalised("gpt2")


def test_bert_classifies_from_its_first_token_and_gpt_from_its_last_real_one():
    hidden = np.random.default_rng(0).normal(size=(1, 4, 32))

    def slots_read(classify):
        nudged = (hidden + (np.arange(4) == slot)[:, None] for slot in range(4))
        return [not np.array_equal(classify(x), classify(hidden)) for x in nudged]

    bert, gpt = (tiny_model(f, task="classify", labels=("a", "b")) for f in ("bert", "gpt2"))
    assert slots_read(bert.classify) == [True, False, False, False]
    keep = np.array([[True, True, True, False]])
    assert slots_read(lambda x: gpt.classify(x, keep)) == [False, False, True, False]


@pytest.mark.parametrize(
    ("stack", "edges"),
    [
        ("encoder", [*range(1, 9), 12, 16, 23, 32, 46, 64, 91]),
        ("decoder", [*range(1, 17), 19, 21, 24, 27, 31, 35, 40, 46, 52, 59, 67, 77, 87, 99, 113]),
    ],
)
def test_t5_starts_each_bucket_where_the_released_code_does(stack, edges):
    buckets = tiny_model("t5").bucket(stack, -np.arange(2000))
    assert (np.flatnonzero(np.diff(buckets)) + 1).tolist() == edges


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("rows", "length"), [(1, 1), (40, 24), (3, 300)])
@pytest.mark.parametrize("order", "CF")
def test_the_tuned_operations_equal_the_plain_ones(family, rows, length, order):
    model = tiny_model(family, max_length=300, layers=1)
    weights = {name: np.array(w, order=order) for name, w in model.weights.items()}
    for weight in weights.values():
        weight.flags.writeable = False
    ids, keep = tokens(rows, length), np.ones((rows, length), bool)
    keep[1:2, : length // 2] = keep[2:3, length // 3 :] = False
    inputs = (ids, ids, keep, keep) if len(model.config.stacks) == 2 else (ids, keep)
    tuned = replace(model, weights=weights).forward(*inputs)
    plain = replace(model.astype(np.float64), ops=Ops()).forward(*inputs)
    assert tuned.dtype == np.float32
    assert np.isfinite(tuned).all()
    assert abs(tuned - plain)[keep].max() < 1e-5 * abs(plain).max()


def test_the_fitted_gelu_is_exact_to_float32_at_any_size():
    x = np.r_[np.linspace(-12, 12, 200_001), -1e4, 1e4, -1e30, 1e30].astype(np.float32)
    error = abs(FastOps().gelu(x.copy()) - Ops().gelu(x.astype(np.float64)))
    assert (error < 2e-7 * np.maximum(abs(x), 1)).all()


@pytest.mark.parametrize("family", ["gpt1", "gpt2", "t5", "bart"])
def test_a_cache_takes_any_chunks_and_can_be_used_twice(family):
    model, ids = tiny_model(family).astype(np.float64), tokens(2, 9)
    source = (tokens(2, 4),) if len(model.config.stacks) == 2 else ()
    first, state = model.step(*source, ids[:, :4], None)
    model.step(*source, ids[:, :3], state)
    second, state = model.step(*source, ids[:, 4:5], state)
    third, _ = model.step(*source, ids[:, 5:], state)
    assert np.allclose(np.hstack([first, second, third]), model.forward(*source, ids), atol=1e-12)


@pytest.mark.parametrize("padding", [slice(0, 3), slice(3, 6)])
def test_a_padded_row_writes_what_it_would_alone_and_stops_at_its_eos(padding):
    model, ids, keep = tiny_model("gpt2"), tokens(2, 6), np.ones((2, 6), bool)
    keep[0, padding] = False
    alone = model.generate(ids[:1, keep[0]], 8)[0]
    assert np.array_equal(model.generate(ids, 8, keep)[0], alone)
    ending = replace(model, config=replace(model.config, eos_id=int(alone[0]), pad_id=0))
    written = ending.generate(ids, 8, keep)
    assert written[0].tolist() == [alone[0], *[0] * 7]
    assert np.array_equal(written[1, :3], model.generate(ids[1:], 3)[0])


def test_a_caller_may_give_the_mask_and_the_embeddings():
    model, ids = tiny_model("gpt2"), tokens(1, 4)
    vectors = model.weights["tokens"][ids]
    assert np.array_equal(model.forward(ids * 0, embeddings=vectors), model.forward(ids))
    alone = model.forward(ids, visible=np.eye(4, dtype=bool)[None])
    assert np.allclose(alone[:, 3:], model.forward(ids[:, 3:], positions=[[3]]), atol=1e-5)


@pytest.mark.parametrize(
    ("inputs", "words"),
    [
        ((tokens(1, 65),), "has 64 positions"),
        (([[5, -1]],), "no row -1"),
        (([[96]],), "no row 96"),
        (([5, 6],), r"must be \[rows, tokens\]"),
        (([[0.5]],), "whole numbers"),
        ((tokens(1, 3), np.ones((1, 2), bool)), "keep must cover"),
    ],
)
def test_bad_input_is_named(inputs, words):
    with pytest.raises(UsageError, match=words):
        tiny_model("gpt2").forward(*inputs)


def test_designed_weights_repeat_and_are_exact_in_bfloat16():
    weights, again = designed_weights(tiny("t5"), 3), designed_weights(tiny("t5"), 3, np.float64)
    assert all(np.array_equal(weights[name], again[name]) for name in weights)
    assert not any((weight.view(np.uint32) & 0xFFFF).any() for weight in weights.values())
    assert weights["tokens"].std() == pytest.approx(3e-3, rel=0.1)


@pytest.mark.parametrize("norm", ["layer", "rms"])
@pytest.mark.parametrize("dense_biases", [False, True])
def test_the_norm_and_the_dense_biases_are_separate_choices(norm, dense_biases, monkeypatch):
    layout = replace(LAYOUTS["gpt2"], norm=norm, dense_biases=dense_biases)
    monkeypatch.setitem(LAYOUTS, "gpt2", layout)
    model = tiny_model("gpt2")
    assert ("decoder.final_norm.bias" in model.weights) == (norm == "layer")
    assert ("decoder.0.attention.query.bias" in model.weights) == dense_biases
    assert sum(weight.size for weight in model.weights.values()) == count(model.config)
    x = np.linspace(-1, 1, model.config.width)
    shifted, plain = (model.norm("decoder.final_norm", each) for each in (x + 1, x))
    assert np.allclose(shifted, plain) == (norm == "layer")
