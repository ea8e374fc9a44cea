"""The gradient claims on subjects that the catalogue does not have: odd ones, and torch's."""

from dataclasses import replace

import numpy as np
import pytest

from redkey_impl.models import tiny_model
from redkey_impl.training.traced_ops import TracedOps
from redkey_impl.weights import round_to_bfloat16
from redkey_properties.engine.options import Options
from redkey_properties.engine.runner import SubjectRun
from redkey_properties.reference.learners import ReferenceLearner, reference_learners
from redkey_properties.selftest.catalogue import specimens
from redkey_properties.subjects.learner import Learner
from redkey_properties.subjects.models import Decoder
from redkey_spec.claims import gradients as claims
from redkey_spec.errors import UsageError


def learner(family="gpt2", **facts):
    model = tiny_model(family, ops=TracedOps(), layers=1, max_length=8)
    return ReferenceLearner(model).as_learner(**facts)


def verdicts(subject, *claims):
    results = SubjectRun(subject, Options(profile="quick", claims=claims)).run()
    return {result.claim.removeprefix("gradients."): result.verdict for result in results}


@pytest.mark.slow
def test_the_reference_passes_every_claim_that_applies():
    found = [list(verdicts(subject).values()) for subject in reference_learners()]
    assert found == [["pass", "skipped", *["pass"] * 11], ["pass"] * 13, ["pass"] * 13]


def test_training_that_changes_nothing_fails():
    found = verdicts(learner(gradients=None, train=lambda ids, labels: None))
    assert (found["stay_tied"], found["same_visibility"]) == ("inconclusive", "fail")


@pytest.mark.parametrize(
    "gradients",
    [
        lambda ids, labels: None,
        lambda ids, labels: (None, None),
        lambda ids, labels: (ids, ids),
        lambda ids, labels: [np.zeros((*ids.shape, 4))] * 2,
        lambda ids, labels: [np.full((*ids.shape, 4), np.nan)] * 2,
    ],
)
def test_gradients_that_are_missing_or_malformed_fail(gradients):
    found = verdicts(learner(gradients=gradients), "gradients.only_scored", "gradients.no_future")
    assert found == {"only_scored": "fail", "no_future": "inconclusive"}


def test_token_vectors_that_get_no_gradient_fail():
    def detached(ids, labels):
        return np.zeros((*ids.shape, 4)), (labels != -100)[..., None]

    found = verdicts(learner(gradients=detached), "gradients.only_scored", "gradients.no_future")
    assert found == {"only_scored": "fail", "no_future": "inconclusive"}


def test_a_drawn_batch_shows_what_no_planned_one_does():
    sound = learner()

    def first_micro_batch_only(ids, labels):
        return sound.gradients(ids, np.where(np.arange(len(ids))[:, None] < 4, labels, -100))

    run = SubjectRun(learner(gradients=first_micro_batch_only), Options())
    result = run.result(claims.only_scored)
    assert result.verdict == "fail"
    assert not any(result.evidence[0].rows["gradient"])


def test_a_leak_is_found_in_more_rows_than_are_planned():
    def gradients(ids, labels):
        scored = (labels != -100)[..., None]
        return scored | (len(ids) > 3), scored

    run = SubjectRun(learner(gradients=gradients), Options())
    assert run.result(claims.no_future).verdict == "fail"


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("unscored_trained_towards_zero", "unscored_too"),
        ("trained_with_undeclared_shift", "shift_too_many"),
        ("training_path_unmasked_in_bfloat16", "other_path"),
        ("accumulates_a_mean_of_means", "mean_of_means"),
        ("accumulates_a_mean_of_means_in_mixed_precision", "mean_of_means"),
        ("accumulation_divided_by_steps_too", "constant_factor"),
        ("gradients_cleared_in_the_loop", "only_last"),
        pytest.param("head_tied_by_copying", "copied", marks=pytest.mark.slow),
        pytest.param("head_never_tied", "never_tied", marks=pytest.mark.slow),
    ],
)
def test_the_cause_is_named(name, cause):
    [fault] = (specimen for specimen in specimens() if specimen.name == name)
    [result] = SubjectRun(fault.build(), Options(0, "quick", (fault.breaks,))).run()
    assert (result.verdict, result.causes) == ("fail", (f"gradients.{cause}",))


def accumulated(change):
    """The result for the reference, whose gradient is passed through `change`."""
    sound = ReferenceLearner(tiny_model("gpt2", ops=TracedOps(), layers=1, max_length=8))
    subject = sound.as_learner(
        gradients=None, accumulate=lambda batches: change(sound.accumulate(batches))
    )
    return SubjectRun(subject, Options(profile="quick")).result(claims.accumulated)


def never_cleared():
    earlier = []
    return lambda gradient: earlier.append(gradient) or sum(earlier)


@pytest.mark.parametrize(
    ("change", "verdict", "causes"),
    [
        (lambda g: {"a": [g[:9].tolist(), None], "b": (g[9:],)}, "pass", ()),
        (lambda g: round_to_bfloat16(g + 1e-3 * g[::-1] * np.random.rand()), "inconclusive", ()),
        (lambda g: None, "fail", ()),
        (lambda g: g.sum(), "fail", ()),
        (lambda g: 0 * g, "fail", ()),
        (lambda g: 1 + 1e-4 * g, "fail", ()),
        (never_cleared(), "fail", ("gradients.unrepeatable",)),
    ],
    ids=["nested", "rounded", "None", "a loss", "zeros", "weights", "never cleared"],
)
def test_what_accumulate_returns_is_read_with_care(change, verdict, causes):
    result = accumulated(change)
    assert (result.verdict, result.causes) == (verdict, causes), result.message


@pytest.mark.parametrize(
    ("family", "facts", "advice"),
    [
        ("gpt2", {"model": print}, "Wrap it"),
        ("gpt2", {"shifts": "yes"}, "True or False"),
        ("gpt2", {"gradients": None, "train": None}, "`gradients=`, `train=`"),
        ("gpt2", {"train": lambda ids, labels, source: None}, "only then"),
        ("t5", {"train": lambda ids, labels: None}, "must take `source`"),
    ],
)
def test_an_impossible_learner_is_refused(family, facts, advice):
    with pytest.raises(UsageError, match=advice):
        learner(family, **facts)


@pytest.mark.peer
@pytest.mark.parametrize("copied", [False, True])
def test_a_torch_model_is_judged_rightly(copied):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "n_positions": 16, "n_embd": 16, "n_layer": 1, "n_head": 2}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)).eval()
    if copied:
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())
    optimiser = torch.optim.AdamW(model.parameters())

    def gradients(ids, labels):
        vectors = model.transformer.wte(ids)
        outputs = model(inputs_embeds=vectors, labels=labels)
        return torch.autograd.grad(outputs.loss, (vectors, outputs.logits))

    def train(ids, labels):
        optimiser.zero_grad()
        model(ids, labels=labels).loss.backward()
        optimiser.step()

    subject = Learner(
        Decoder(lambda ids: model(ids), vocab_size=50, max_length=16, arrays="torch"),
        shifts=True,
        gradients=gradients,
        train=train,
        tied=lambda: (model.transformer.wte.weight, model.lm_head.weight),
    )
    found = {claim: verdict for claim, verdict in verdicts(subject).items() if verdict != "pass"}
    skipped = dict.fromkeys(["accumulated", "original", "step.reloads", "step.resumes"], "skipped")
    assert found == skipped | ({"stay_tied": "fail"} if copied else {})
    assert (
        verdicts(replace(subject, shifts=False), "gradients.only_scored")["only_scored"] == "fail"
    )


@pytest.mark.peer
@pytest.mark.parametrize(
    ("loop", "verdict", "causes"),
    [
        ("right", "pass", ()),
        ("autocast", "inconclusive", ()),
        ("means", "fail", ("gradients.mean_of_means",)),
        ("means in autocast", "fail", ("gradients.mean_of_means",)),
        ("steps too", "fail", ("gradients.constant_factor",)),
    ],
)
def test_a_torch_loop_that_accumulates(loop, verdict, causes):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "n_positions": 16, "n_embd": 16, "n_layer": 1, "n_head": 2}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)).eval()

    def accumulate(batches):
        model.zero_grad()
        total = sum((labels[:, 1:] != -100).sum() for _, labels in batches)
        for ids, labels in batches:
            with torch.autocast("cpu", enabled="autocast" in loop):
                items = None if "means" in loop else total
                loss = model(ids, labels=labels, num_items_in_batch=items).loss
            (loss if loop in ("right", "autocast") else loss / len(batches)).backward()
        return [weight.grad for weight in model.parameters()]

    decoder = Decoder(lambda ids: model(ids), vocab_size=50, max_length=16, arrays="torch")
    run = SubjectRun(Learner(decoder, shifts=True, accumulate=accumulate), Options(0, "quick"))
    result = run.result(claims.accumulated)
    assert (result.verdict, result.causes) == (verdict, causes), result.message
