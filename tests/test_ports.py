"""Ports, from the user's side. Those of transformers are in test_transformers_as_ports.py."""

import json
import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import load_file

import redkey
from redkey_impl import checkpoints
from redkey_impl.models import tiny_model
from redkey_impl.ops import Ops
from redkey_properties.ports.causes import altered, attention, norms, wiring
from redkey_properties.reference.rounding import EMULATIONS, QuantisedWeights
from redkey_properties.selftest.catalogue import ports
from redkey_properties.selftest.catalogue.ports import planted
from redkey_spec.configs.config_json import to_json
from redkey_spec.configs.presets import tiny

EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "examples/bert_port.py"))


def results(port, claims="numerics"):
    report = redkey.check(port, claims=claims, profile="quick")
    return {result.claim.removeprefix("numerics."): result for result in report.results}


def verdicts(port, claims="numerics"):
    return {claim: result.verdict for claim, result in results(port, claims).items()}


def plain(folder):
    model = checkpoints.load(folder)
    return lambda ids: model.forward(ids)


def test_the_example_passes_the_black_box_claims_too():
    found = verdicts(EXAMPLE["subject"], claims=())
    assert {"values", "padding.unread", "segments.matter"} <= set(found)
    others = {claim: verdict for claim, verdict in found.items() if verdict != "pass"}
    assert others == {"positions.given": "skipped", "options": "variant"}  # it demands its keys


def test_one_cause_raises_one_alarm_and_is_named():
    found = results(EXAMPLE["hasty"])
    assert [result.verdict for result in found.values()] == ["fail", *["inconclusive"] * 2]
    assert found["values"].causes == ("activation.other",)


def test_padding_is_tried_only_if_forward_names_keep():
    found = verdicts(redkey.Port(plain, family="bert"), claims=["padding", "numerics"])
    assert {found[claim] for claim in found if claim.startswith("padding")} == {"skipped"}
    assert (found["values"], found["extremes"]) == ("pass", "skipped")


def test_folders_outlive_load_and_are_then_removed():
    folders = []

    def lazy(folder):
        folders.append(Path(folder))
        return lambda ids: plain(folder)(ids)

    port = redkey.Port(lazy, family="gpt2")
    assert set(verdicts(port, ["numerics", "batch.independent"]).values()) == {"pass"}
    assert folders
    assert not any(folder.exists() for folder in folders)


def test_a_refused_configuration_is_an_error_that_names_it():
    def load(folder):
        if not checkpoints.load(folder).config.tied:
            raise NotImplementedError("tied heads only")
        return plain(folder)

    found = results(redkey.Port(load, family="gpt2"))
    assert (found["values"].verdict, found["options"].verdict) == ("pass", "error")
    assert "an untied head" in found["options"].message
    assert "tied heads only" in found["options"].message


@pytest.mark.parametrize("returned", [None, lambda ids, mask: ids])
def test_load_must_return_a_forward(returned):
    (result,) = results(redkey.Port(lambda _: returned, family="gpt2"), "output.shape").values()
    assert result.verdict == "error"
    assert "load must return a forward function" in result.message


@pytest.mark.peer
def test_a_subject_that_load_returns_gets_its_own_kind_of_arrays():
    pytest.importorskip("torch")

    def load(folder):
        forward = plain(folder)
        facts = {"vocab_size": 9, "max_length": 9, "arrays": "torch"}
        return redkey.Decoder(lambda ids: forward(ids.numpy()), **facts)

    assert verdicts(redkey.Port(load, family="gpt2"), "output.shape") == {"output.shape": "pass"}


def test_a_port_of_one_size_gets_only_that():
    size, seen = tiny("gpt2", width=16, layers=1), set()

    def load(folder):
        seen.add(checkpoints.load(folder).config)
        return plain(folder)

    found = verdicts(redkey.Port(load, family="gpt2", config=to_json(size)))
    assert found == {"values": "pass", "options": "skipped", "extremes": "pass"}
    assert seen == {size}


def test_a_port_of_one_checkpoint_is_diagnosed_on_that(tmp_path):
    checkpoints.save(tiny_model("gpt2", width=16), tmp_path)
    # With 4 heads of width 4, two wrong rules give one scale.
    fault = attention.scale_rule(("", "1/sqrt(width)"))
    found = results(planted("gpt2", fault, checkpoint=tmp_path))["values"]
    assert found.causes == ("attention.scale_rule",)
    assert all(rule in found.message for rule in ("1/sqrt(width)", "1/(head width)"))
    assert (tmp_path / "model.safetensors").exists()


@pytest.mark.parametrize(
    ("keywords", "complaint"),
    [
        ({"family": "gtp2"}, "no family 'gtp2'. The reference has: bert, "),
        ({"family": "bert", "precision": "half"}, "precision can't be"),
        ({"family": "bert", "config": "gpt2"}, "config is of a gpt2 model"),
        ({"family": "gpt2", "config": "gpt3"}, "the limit is"),
        ({"family": "gpt2", "config": tiny("gpt2", vocab_size=32)}, "are equal"),
        ({"family": "bert", "checkpoint": "nowhere"}, "a folder with a config.json"),
    ],
)
def test_wrong_use_is_refused_at_once(keywords, complaint):
    with pytest.raises(redkey.UsageError, match=complaint):
        redkey.Port(plain, **keywords)


@pytest.mark.parametrize("family", ["bert", "gpt2"])
def test_a_mask_that_only_extreme_scores_overcome_is_a_variant(family):
    found = results(planted(family, attention.mask_added(-1e4)))
    assert [result.verdict for result in found.values()] == ["pass", "pass", "variant"]
    assert "-10000" in found["extremes"].message


@pytest.mark.parametrize("precision", ["tf32", "float16", "bfloat16", "int8"])
def test_a_coarse_format_passes_and_says_what_it_hides(precision):
    port = planted("bert", ops=EMULATIONS[precision](), precision=precision)
    result = results(port, "numerics.values")["values"]
    assert result.verdict == "pass"
    assert "the other form of GELU" in result.message


@pytest.mark.parametrize("precision", ["bfloat16", "int8"])
def test_an_ignored_epsilon_fails_in_a_coarse_format(precision):
    port = planted("gpt2", norms.epsilon(1e-5), ops=EMULATIONS[precision](), precision=precision)
    result = results(port, "numerics.options")["options"]
    assert (result.verdict, result.causes) == ("fail", ("norm.epsilon",))
    assert "`layer_norm_epsilon`" in result.message


def test_an_option_that_can_not_show_is_not_covered():
    port = redkey.Port(
        lambda folder: lambda ids: checkpoints.load(folder).hidden(ids), family="gpt2"
    )
    covered, others = results(port, "numerics.options")["options"].message.split("Not covered")
    assert ("untied" in covered, "untied" in others) == (False, True)


@pytest.mark.slow
def test_quantised_embeddings_are_not_blamed_for_a_fault_elsewhere():
    class Rolled(QuantisedWeights):
        def activate(self, name, x, activation):
            return np.roll(super().activate(name, x, activation), "feed_forward" in name, -1)

    found = results(planted("bert", ops=Rolled(8), precision="int8"), "numerics.values")
    assert "it departs in the feed-forward network." in found["values"].message


@pytest.mark.slow
def test_a_first_token_that_is_fixed_must_be_declared():
    ends = []

    def load(folder):
        model = checkpoints.load(folder)

        def forward(source, target):
            ends.extend((source == model.config.eos_id).all(axis=1))
            start = np.full((len(target), 1), model.config.start_id)
            return model.forward(source, np.hstack([start, target[:, 1:]]))

        return forward

    claims = ["causal", "cross", "numerics.values"]
    declared = verdicts(redkey.Port(load, family="t5", fixed_start=True), claims)
    assert {"values", "causal.reads_past"} <= {c for c in declared if declared[c] == "pass"}
    assert set(declared.values()) <= {"pass", "skipped"}
    assert not any(ends)  # CTranslate2 gives no outputs for a source of nothing but its end
    assert "fail" in verdicts(redkey.Port(load, family="t5"), "causal").values()


def classifier(family, *faults, **facts):
    def load(folder):
        model = altered(checkpoints.load(folder), faults)
        if not model.config.labels:  # as transformers would, it makes up a head
            return lambda ids, keep: np.zeros((len(ids), 2), np.float32)
        if family == "bert":
            return lambda ids, keep: model.classify(model.hidden(ids, keep))
        return lambda ids, keep: model.classify(model.hidden(ids, keep), keep)

    return redkey.Port(load, family=family, **facts)


@pytest.mark.parametrize(("family", "facts"), [("bert", {}), ("qwen2", {"task": "classify"})])
def test_a_port_may_return_class_logits(family, facts):
    found = results(classifier(family, **facts), claims=())
    held = {claim for claim in found if found[claim].verdict != "skipped"}
    assert {claim: found[claim].verdict for claim in held} == {"values": "pass", "options": "pass"}
    assert " rows of checkpoints" in found["values"].message


@pytest.mark.slow
@pytest.mark.parametrize("read", [lambda logits: logits, lambda logits: logits[:, 0]])
def test_one_score_for_each_row_is_recognised(read):
    def load(folder):
        if not checkpoints.load(folder).config.labels:  # as transformers would, it makes up a head
            return lambda ids: read(np.zeros((len(ids), 1), np.float32))
        return ports.with_head("score", read).load(folder)

    found = results(redkey.Port(load, family="bert"), "numerics.values")["values"]
    assert (found.verdict, found.coverage) == ("pass", "")


@pytest.mark.parametrize(
    "read",
    [
        lambda logits: logits,
        lambda logits: (logits[..., 0], logits[..., 1]),
        lambda logits: SimpleNamespace(start_logits=logits[..., 0], end_logits=logits[..., 1]),
    ],
)
def test_an_answers_span_may_come_in_any_usual_form(read):
    found = results(ports.with_head("answer", read), ["numerics.values", "padding.unread"])
    assert {result.verdict for result in found.values()} == {"pass"}
    assert found["values"].coverage == ""


def test_the_last_line_says_that_a_head_was_not_compared():
    report = redkey.check(EXAMPLE["subject"], claims="numerics.values", profile="quick")
    assert "head was not compared" in report.results[0].coverage
    assert report.results[0].coverage in " ".join(str(report).split()).partition("OK.")[2]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "rows", "facts"),
    [
        ("llama", [1, 2], {}),
        ("llama", [50], {"special_ids": [50]}),
        ("bert", [0], {}),  # the pad id, and a tied head
        ("mistral", [41], {"precision": "int8-rows"}),
    ],
)
def test_lost_rows_of_the_token_table_are_named(family, rows, facts):
    found = results(ports.without_rows(family, rows, **facts), "numerics.values")["values"]
    assert found.verdict == "fail"
    assert found.message.endswith(f": {', '.join(map(str, rows))}.")


@pytest.mark.slow
def test_a_large_vocabulary_is_read_whole_or_the_result_says_how_much():
    port = ports.without_rows("llama", [4_321], config=tiny("llama", vocab_size=5_000, layers=1))
    (whole,) = redkey.check(port, claims="numerics.values").results
    assert (whole.verdict, whole.message.endswith(": 4321.")) == ("fail", True)
    part = results(port, "numerics.values")["values"]
    assert (part.verdict, "of its 5,000 ids" in part.coverage) == ("pass", True)


def test_a_port_may_raise_on_the_ids_that_it_declares_special():
    def load(folder):
        forward = plain(folder)
        return lambda ids: 1 / 0 if (ids == 50).any() else forward(ids)

    found = results(redkey.Port(load, family="gpt2", special_ids=[50]), "numerics.values")["values"]
    assert (found.verdict, "95 of its 96 ids" in found.coverage) == ("pass", True)


@pytest.mark.slow
def test_a_common_offset_in_the_logits_hides_no_fault():
    found = results(ports.port_whose_fault_hides_in_an_offset(), "numerics.values")["values"]
    assert (found.causes, "0.93" in found.message) == (("head.factor",), True)


@pytest.mark.slow
def test_a_fault_is_named_from_class_logits():
    port = classifier("bert", wiring.activation(("gelu", "gelu_tanh")), task="classify")
    assert results(port, "numerics.values")["values"].causes == ("activation.other",)


def test_undeclared_rounding_is_not_blamed_on_a_cause():
    result = results(planted("gpt2", ops=EMULATIONS["tf32"]()))["values"]
    assert (result.verdict, result.causes) == ("fail", ())
    assert "tf32" in result.notes[0]


def test_a_fault_of_the_size_of_rounding_is_not_excused_as_rounding():
    class Mistyped(Ops):
        def gelu_tanh(self, x):
            return x * (1 + np.tanh(0.79788456 * (x + 0.04715 * x**3))) / 2

    (note,) = results(planted("gpt2", ops=Mistyped()))["values"].notes
    assert note.startswith("Unlike rounding noise")


def test_an_overflow_is_traced_to_its_own_sublayer():
    class Unshifted(Ops):
        def softmax(self, name, x):
            return np.exp(x) / np.exp(x).sum(axis=-1, keepdims=True)

    message = results(planted("gpt2", ops=Unshifted()))["values"].message
    assert "it departs in self-attention, in its scores (its softmax" in message


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "fault"),
    [
        ("gpt2", attention.causal_edge(1)),
        ("gpt2", wiring.layer_order("reversed")),
        ("gpt2", wiring.last_layer_skipped()),
        ("gpt2", wiring.normalised_output("log-probabilities")),
        ("bert", wiring.activation(("gelu", "identity"), "transform")),
        ("bert", wiring.bare_head()),
        ("bert", wiring.rounded_weights(("bfloat16", 2))),
        ("t5", wiring.even_stacks()),
    ],
)
def test_a_mistake_in_the_wiring_is_named_with_its_value_and_place(family, fault):
    (alarm,) = (r for r in results(planted(family, fault)).values() if r.verdict == "fail")
    assert alarm.causes == (fault.cause.id,)
    assert fault.words(tiny(family)).lower() in alarm.message.lower()


@pytest.mark.slow
def test_drawn_batches_are_many_and_have_just_enough_tokens():
    sizes = {}

    def load(folder):
        forward = plain(folder)
        return lambda ids: sizes.setdefault(folder, []).append(ids.size) or forward(ids)

    port = redkey.Port(load, family="gpt2", config=tiny("gpt2", layers=1))
    (result,) = redkey.check(port, claims="numerics.values", profile="thorough").results
    *_, calls = sizes.values()
    drawn = calls[:-2]  # before those that try every id
    assert (result.verdict, len(drawn)) == ("pass", 40)
    assert 160 <= min(drawn) <= max(drawn) < 300


@pytest.mark.slow
def test_a_drawn_shape_shows_what_no_planned_one_does():
    def load(folder):
        forward = plain(folder)
        return lambda ids: forward(ids) * (1.5 if 24 < ids.shape[1] < 64 else 1)

    (result,) = redkey.check(redkey.Port(load, family="gpt2"), claims="numerics.values").results
    assert result.verdict == "fail"
    assert result.notes[-1].startswith("It shows on a drawn batch: ids[")


@pytest.mark.filterwarnings("ignore:overflow")
def test_no_pass_if_the_reference_overflows_in_the_declared_precision(tmp_path):
    model = tiny_model("gpt2", layers=1)
    model.weights["decoder.0.feed_forward.down.weight"] *= 1e6
    checkpoints.save(model, tmp_path)
    port = planted("gpt2", attention.scale_factor(9), checkpoint=tmp_path, precision="float16")
    result = results(port, "numerics.values")["values"]
    assert (result.verdict, "overflows in float16" in result.message) == ("inconclusive", True)


def test_two_values_are_fitted_together():
    port = planted("gpt2", norms.epsilon(3e-4), wiring.embedding_factor(1.25))
    found = results(port)["values"]
    assert set(found.causes) == {"norm.epsilon", "embedding.factor"}
    assert all(value in found.message for value in ("0.0003", "1.25"))


def test_hidden_states_give_the_first_layer_that_departs():
    def load(folder):
        model = checkpoints.load(folder)
        if "decoder.1.feed_forward.up.bias" in model.weights:
            model.weights["decoder.1.feed_forward.up.bias"] *= 2

        def forward(ids):
            logits = model.forward(ids, trace=(trace := {}))
            states = [state for state in trace.values() if state.ndim == 3]
            return SimpleNamespace(logits=logits, hidden_states=states)

        return forward

    found = results(redkey.Port(load, family="gpt2"))["values"]
    assert (found.verdict, found.causes) == ("fail", ())
    assert all(place in found.message for place in ("feed-forward network", "layer 1"))


@pytest.mark.slow
def test_exported_cases_tell_a_right_port_from_a_wrong_one(shell, tmp_path):
    assert shell("redkey", "export", "bert", "--out", "cases").returncode == 0
    folder = tmp_path / "cases"

    def within_tolerance(case, gelu):
        tensors = load_file(folder / case["file"])
        ids = tensors["ids"]
        keep = tensors.get("keep", np.ones(ids.shape, bool))
        forward = EXAMPLE["load"](folder / case["checkpoint"], gelu)
        gap = (forward(ids, keep, tensors.get("segments", ids * 0)) - tensors["hidden"])[keep]
        bound = case["tolerance"]["hidden"]["float32"] * np.linalg.norm(tensors["hidden"])
        return np.linalg.norm(gap) <= bound

    cases = json.loads((folder / "cases.json").read_text())["cases"]
    required = [case for case in cases if not case["may_refuse"]]
    assert all(within_tolerance(case, EXAMPLE["exact_gelu"]) for case in required)
    assert not within_tolerance(cases[0], EXAMPLE["tanh_gelu"])

    again = shell("redkey", "export", "bert", "--out", "cases")
    assert (again.returncode, "is not empty" in again.stderr) == (2, True)
