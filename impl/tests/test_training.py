"""Gradients against finite differences and against torch, and the loop that uses them."""

from dataclasses import replace

import numpy as np
import pytest

from redkey_impl import checkpoints
from redkey_impl.models import TextToText, tiny_model
from redkey_impl.objectives.cross_entropy import cross_entropy
from redkey_impl.ops import Ops
from redkey_impl.training.gradients import flatten, loss_and_gradient, traced_loss, unflatten
from redkey_impl.training.loop import Adam, initial_weights, train
from redkey_impl.training.traced_ops import TracedOps
from redkey_spec.configs.presets import FAMILIES

IDS = np.array([[5, 9, 5, 7, 11], [8, 6, 10, 4, 4]])  # a repeated id sums two gradients
KEEP = np.array([[True] * 5, [True] * 3 + [False] * 2])
LABELS = np.array([[9, -100, 7, 11, 3], [6, 10, 3, -100, -100]])
SOURCE = np.array([[12, 13, 14], [15, 16, 17]])


def small(family, **changes):
    return tiny_model(family, ops=TracedOps(), vocab_size=20, **changes).astype(np.float64)


def logits(model):
    if isinstance(model, TextToText):
        return model.forward(SOURCE, IDS, keep=KEEP)
    return model.forward(IDS, KEEP)


def loss(model, labels):
    return traced_loss(logits(model), labels)


@pytest.mark.parametrize(
    ("family", "changes"),
    [*((family, {}) for family in FAMILIES), ("gpt2", {"activation": "silu"})],
)
def test_each_weight_s_gradient_matches_finite_differences(family, changes):
    model, rng = small(family, layers=1, **changes), np.random.default_rng(0)
    value, gradient = loss_and_gradient(model, loss, LABELS)

    def plain_loss(name, change):
        weights = model.weights | {name: model.weights[name] + change}
        return cross_entropy(logits(replace(model, weights=weights, ops=Ops())), LABELS)

    assert value == pytest.approx(plain_loss("tokens", 0))
    for name, slopes in unflatten(gradient, model.weights).items():
        step = 1e-6 * rng.normal(size=slopes.shape)
        difference = (plain_loss(name, step) - plain_loss(name, -step)) / 2
        assert (slopes * step).sum() == pytest.approx(difference, rel=1e-5, abs=1e-13), name


def test_bert_pretrains_one_encoder_on_the_sum_of_both_objectives():
    def masked(model, labels):
        return traced_loss(model.logits(model.hidden(IDS, KEEP)), labels)

    def next_sentence(model, _):
        return traced_loss(model.next_sentence(model.hidden(IDS, KEEP))[:, None], np.c_[[0, 1]])

    def reached(objective):
        model = small("bert", task="pretraining")
        slopes = unflatten(loss_and_gradient(model, objective, LABELS)[1], model.weights)
        return {name for name in ("lm.bias", "nsp.weight", "segments") if slopes[name].any()}

    assert reached(masked) == {"lm.bias", "segments"}
    assert reached(next_sentence) == {"nsp.weight", "segments"}
    assert len(reached(lambda *given: masked(*given) + next_sentence(*given))) == 3


@pytest.mark.peer
@pytest.mark.parametrize("family", FAMILIES)
def test_gradients_match_torch(family, tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    model = small(family, task="lm", pooler=False)
    gradient = unflatten(loss_and_gradient(model, loss, LABELS)[1], model.weights)

    def in_torch(weights, name):
        folder = checkpoints.save(replace(model, weights=weights), tmp_path / name)
        kind = transformers.AutoConfig.from_pretrained(folder).architectures[0]
        eager = {"experts_implementation": "eager"} if model.config.experts else {}
        kind = getattr(transformers, kind)
        return kind.from_pretrained(folder, dtype=torch.float64, **eager).eval()

    theirs, ours = in_torch(model.weights, "weights"), in_torch(gradient, "gradient")
    ids, keep, source, labels = map(torch.tensor, (IDS, KEEP, SOURCE, LABELS))
    if isinstance(model, TextToText):
        outputs = theirs(source, decoder_input_ids=ids, decoder_attention_mask=keep.long())
    else:
        outputs = theirs(ids, attention_mask=keep.long())
    torch.nn.functional.cross_entropy(outputs.logits.transpose(1, 2), labels).backward()

    for (name, weight), slopes in zip(theirs.named_parameters(), ours.parameters(), strict=True):
        torch.testing.assert_close(slopes, weight.grad, rtol=1e-4, atol=1e-6, msg=name)


@pytest.mark.peer
def test_adam_matches_torch():
    torch = pytest.importorskip("torch")
    weight = torch.zeros(6, dtype=torch.float64, requires_grad=True)
    theirs, ours, moved = torch.optim.Adam([weight], lr=1, betas=(0.9, 0.98)), Adam(), 0
    for gradient in (
        np.random.default_rng(0).normal(size=(8, 6)) * np.geomspace(0.05, 5, 8)[:, None]
    ):
        weight.grad = torch.tensor(gradient)
        torch.nn.utils.clip_grad_norm_([weight], 1)
        theirs.step()
        moved += ours.direction(gradient)
    np.testing.assert_allclose(moved, weight.detach(), rtol=1e-4)


@pytest.mark.parametrize("family", ["bert", "gpt2", "t5"])
def test_training_fits_a_batch_in_float32_and_leaves_the_first_model_alone(family):
    model = small(family)
    model = replace(model, weights=initial_weights(model.config, seed=0))
    start = flatten(model.weights)
    trained, losses = train(model, loss, [LABELS] * 30, rate=1e-2)
    assert losses[0] > 2 > 0.2 > losses[-1]
    assert flatten(trained.weights).dtype == np.float32
    np.testing.assert_array_equal(flatten(model.weights), start)
