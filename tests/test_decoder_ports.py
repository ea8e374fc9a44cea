"""Ports of Llama and the decoders after it. The example is independent of the reference."""

import json
import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import redkey
from redkey_impl import checkpoints
from redkey_impl.models import tiny_model
from redkey_impl.ops import Ops
from redkey_properties.ports.causes import (
    attention,
    caps,
    norms,
    rotary,
    routing,
    windows,
    wiring,
)
from redkey_properties.ports.causes.altering import overriding
from redkey_properties.ports.checkpoints.reference import ReferenceSuite
from redkey_properties.ports.export import export
from redkey_properties.ports.harness.published import plan
from redkey_properties.reference.rounding import EMULATIONS
from redkey_properties.selftest.catalogue import ports
from redkey_properties.selftest.catalogue.ports import around, planted
from redkey_spec.configs.presets import FAMILIES, tiny

EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "examples/llama_port.py"))
Llama = EXAMPLE["Llama"]


def result(port, claim):
    *_, last = redkey.check(port, claims=f"numerics.{claim}", profile="quick").results
    return last


def llama(kind=Llama, **settings):
    """The example, which believes these settings in place of the checkpoint's."""

    def load(folder):
        model = kind(folder)
        model.config |= settings
        return model.forward

    return redkey.Port(load, family="llama")


class Tiled(Llama):
    def for_each_query(self, heads):
        return np.tile(heads, (1, self.config["num_attention_heads"] // heads.shape[1], 1, 1))


class Swapped(Llama):
    def gated(self, gate, up):
        return super().gated(up, gate)


class QueriesOnly(Llama):
    def with_positions(self, queries, keys):
        return self.rotate(queries), keys


class Unrotated(Llama):
    def rotate(self, heads):
        return heads


class Unchecked(Llama):
    def __init__(self, folder):
        self.config = json.loads(Path(folder, "config.json").read_text())
        self.weights = load_file(Path(folder, "model.safetensors"))


def test_the_example_passes_and_may_refuse_rare_options():
    results = redkey.check(EXAMPLE["subject"], claims="numerics", profile="quick").results
    assert [r.variant or r.verdict for r in results] == ["pass", "refuses_options", "pass"]
    covered, refused = results[1].message.split("The port raised on:")
    assert "a rotary base of 100" in covered
    assert "yarn" in refused
    assert "yarn" not in covered


@pytest.mark.parametrize(
    ("port", "cause"),
    [
        (EXAMPLE["hasty"], "rotary.layout"),
        (llama(rope_theta=5e5), "rotary.base"),
        (llama(Tiled), "attention.grouping"),
        (llama(Swapped), "activation.gate_swapped"),
        (llama(rms_norm_eps=1e-5), "norm.epsilon"),
        (llama(QueriesOnly), "rotary.missing"),
        (llama(Unrotated), "rotary.missing"),
    ],
)
def test_a_usual_mistake_is_named(port, cause):
    found = result(port, "values")
    assert (found.verdict, found.causes) == ("fail", (cause,))


def test_each_ignored_option_is_named_by_its_key():
    found = result(llama(Unchecked, rope_theta=1e4), "options")
    assert {"rotary.base", "scaling.ignored", "weights.biases_ignored"} <= {*found.causes}
    for key in ("`rope_theta`", "`attention_bias`", "`mlp_bias`", "linear", "yarn"):
        assert key in found.message


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "fault", "detail"),
    [
        ("llama", rotary.scaling_factor["llama3"](8.0), " 8;"),
        ("llama", rotary.partial_rotation(0.5), "50%"),
        ("llama", norms.branch_factor(0.5), " 0.5 "),
        ("mistral", windows.no_window(), "`sliding_window`"),
        ("mistral", windows.edge(1), "wide"),
        ("mistral", windows.size(20.0), " 20 "),
        ("qwen2", windows.pattern((True,)), "`layer_types`"),
        ("qwen3", norms.epsilon(1e-5, r"(query|key)\.norm"), "1e-05 in the query and key norms"),
        ("qwen3", norms.no_norm(None, r"key\.norm"), "in the key norms"),
        ("qwen3", norms.head_norms_swapped(), ""),
        ("gemma2", wiring.rounded_embedding_scale("bfloat16"), "bfloat16"),
        ("gemma2", caps.no_score_cap(), "`attn_logit_softcapping`"),
        ("gemma2", caps.no_logit_cap(), "`final_logit_softcapping`"),
        ("gemma2", attention.scale_rule(("", "1/sqrt(head width)")), "`query_pre_attn_scalar`"),
        ("mixtral", routing.shares(routing.NOT_RENORMALISED), "renormalised"),
        ("mixtral", routing.number_chosen(2), " 2;"),
    ],
)
def test_a_fault_in_an_option_is_named_with_nothing_declared(family, fault, detail):
    claims = ["numerics.values", "numerics.options"]
    results = redkey.check(planted(family, fault), claims=claims, profile="quick").results
    (alarm,) = (each for each in results if each.verdict == "fail")
    assert (alarm.causes[0], detail in alarm.message) == (fault.cause.id, True)


@pytest.mark.parametrize(
    ("port", "key"),
    [
        (ports.port_of_the_old_rotary_key, "`rope_theta` absent"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                (ports.port_of_the_new_rotary_key, "`rope_parameters` absent"),
                (ports.port_that_rescales_whatever_is_called_tied, "`tie_word_embeddings` = true"),
                (ports.port_with_a_wrong_default_behind_a_refusal, "`rms_norm_eps` left out"),
                (ports.port_that_takes_null_for_the_usual_cap, "`final_logit_softcapping`"),
                (ports.port_that_takes_null_for_the_usual_window, "`sliding_window` null"),
                (ports.port_that_ignores_the_windows_switch, "`use_sliding_window`"),
            ]
        ),
    ],
)
def test_a_misread_key_is_named(port, key):
    (found,) = redkey.check(port(), claims="numerics.options").results
    assert (found.verdict, key in found.message) == ("fail", True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "key", "field", "assumed"),
    [
        ("mixtral", "rope_theta", "rotary_base", 1e4),
        ("mixtral", "num_experts_per_tok", "chosen_experts", 1),
        ("gemma2", "query_pre_attn_scalar", "score_width", 0),
        ("gemma2", "attn_logit_softcapping", "score_cap", 0),
        ("mistral", "sliding_window", "window", 0),
        ("bert", "layer_norm_eps", "epsilon", 1e-5),
        ("bert", "num_attention_heads", "heads", 8),
        ("t5", "relative_attention_max_distance", "max_distance", 64),
        ("bart", "scale_embedding", "scale_embeddings", True),
    ],
)
def test_a_wrong_default_is_named(family, key, field, assumed):
    def fields(file):
        return {} if key in file | (file.get("rope_parameters") or {}) else {field: assumed}

    (found,) = redkey.check(ports.reading(family, fields), claims="numerics.options").results
    assert (found.causes[0], f"`{key}` left out" in found.message) == ("config.misread", True)


@pytest.mark.slow
def test_a_null_that_is_taken_for_a_number_is_named():
    def fields(file):
        return {"window_pattern": (True,)} if file.get("layer_types", 0) is None else {}

    assert "`layer_types` = null" in result(ports.reading("qwen2", fields), "options").message


@pytest.mark.slow
@pytest.mark.parametrize("word", ["type", "rope_type"])
def test_yarn_comes_with_each_word_for_its_kind(word):
    def fields(file):
        scaling = file.get("rope_scaling") or {}
        alone = scaling.get(word) == "yarn" and not {"type", "rope_type"} <= scaling.keys()
        return {"rotary_scaling": None} if alone else {}

    found = result(ports.reading("qwen2", fields), "options")
    assert (found.verdict, found.causes[0]) == ("fail", "config.misread")


@pytest.mark.slow
def test_a_port_of_one_size_gets_each_form_too():
    port = replace(ports.port_of_the_old_rotary_key(), config=tiny("llama", rotary_base=5e5))
    assert "`rope_theta` absent" in result(port, "options").message


def test_the_forms_cost_a_sound_port_few_loads():
    suite = ReferenceSuite("llama", 0)
    assert len(list(plan(suite.defaults(), suite.options()))) <= 14


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "has", "verdict"),
    [
        ("mistral", lambda config: config.window, "error"),
        ("qwen2", lambda config: config.tied, "error"),
        ("qwen2", lambda config: any(config.windows), "variant"),
    ],
)
def test_only_a_rare_option_may_be_refused(family, has, verdict):
    sound = planted(family)

    def load(folder):
        return 1 / 0 if has(checkpoints.load(folder).config) else sound.load(folder)

    assert result(redkey.Port(load, family=family), "options").verdict == verdict


@pytest.mark.slow
@pytest.mark.parametrize(("family", "verdict"), [("qwen2", "error"), ("qwen3", "variant")])
def test_a_window_that_is_switched_off_is_taken_where_it_is_published(family, verdict):
    def fields(file):
        return 1 / 0 if file.get("sliding_window") else {}

    assert result(ports.reading(family, fields), "options").verdict == verdict


def test_a_pair_of_causes_never_raises():
    checkpoint = ReferenceSuite("qwen3", 0).ordinary()
    oracle, inputs = checkpoint.oracle, checkpoint.inputs(())
    pair = rotary.values_rotated(), norms.norm_after_rotation()
    assert np.isfinite(oracle.outputs(inputs, True, pair)).all()
    impossible = rotary.values_rotated(), norms.norm_placement("nowhere")
    assert np.isnan(oracle.outputs(inputs, True, impossible)).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("port", "words"),
    [
        (ports.port_whose_padding_replaces_its_window, "It departs only in a batch with padding"),
        (ports.port_whose_steps_ignore_the_window, "It departs only in cached steps"),
        (ports.port_whose_short_steps_ignore_the_window, "It departs only in cached steps"),
    ],
)
def test_a_fault_of_one_path_is_said_to_be_so(port, words):
    assert result(port(), "options").message.startswith(words)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rows", "claim", "words"),
    [
        (lambda ids: min(len(ids), 8), "values", "unexplained"),
        (lambda ids: 1 if ids.size > 550 else len(ids), "extremes", "at ordinary scores too"),
    ],
)
def test_a_fault_of_large_batches_is_blamed_on_no_part(rows, claim, words):
    def forward(model, ids, keep):  # the later rows repeat the first ones
        return model.forward(ids, keep)[np.arange(len(ids)) % rows(ids)]

    message = result(around("llama", forward), claim).message
    assert words in message
    assert message.endswith("only in a batch: each row agrees when it is run alone.")


def test_a_nan_that_no_switch_stops_is_given_no_place():
    assert result(ports.port_with_an_empty_last_tile(), "values").message.endswith("unexplained.")


@pytest.mark.slow
def test_a_scale_that_the_last_norm_undoes_is_still_traced_to_the_embeddings():
    def forward(model, ids, keep):
        scaled = overriding(
            model, embed=lambda plain, *given: plain(*given) * (1 + ids[..., None] % 2)
        )
        return scaled.forward(ids, keep)

    assert "look at the embeddings" in result(around("llama", forward), "values").message


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("precision", "block"), [("int8-weights", 32), ("int4", 256)])
def test_every_matrix_reads_whole_blocks(family, precision, block):
    suite = ReferenceSuite(family, 0, thorough=True, precision=precision)
    assert not suite.outline().large  # or else most checkpoints would be left out
    for checkpoint in (*suite.values(), *suite.options()):
        config = checkpoint.oracle.config
        assert not any(
            n % block for n in (config.width, config.inner_width, config.attention_width)
        )


class InGroups(Ops):
    """Another 4-bit scheme than the emulation's: 128 weights share a scale and a minimum."""

    def linear(self, name, x, weight, bias):
        groups = weight.T.reshape(-1, 128)
        least, step = groups.min(1, keepdims=True), np.ptp(groups, axis=1, keepdims=True) / 15
        rounded = least + step * np.round((groups - least) / np.maximum(step, 1e-30))
        return super().linear(name, x, rounded.reshape(weight.T.shape).T, bias)


@pytest.mark.slow
def test_another_4_bit_scheme_passes_and_is_told_what_it_hides():
    found = result(planted("qwen3", ops=InGroups(), precision="int4-weights"), "values")
    assert found.verdict == "pass"
    assert "an attention scale that is 2% off" in found.message


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "fault"),
    [
        ("mixtral", wiring.gate_swapped()),
        ("llama", attention.scale_rule(("", "1/sqrt(width)"))),
        ("llama", attention.causal_edge(-1)),
    ],
)
def test_a_gross_fault_can_not_hide_in_4_bits(family, fault):
    found = result(planted(family, fault, ops=InGroups(), precision="int4-weights"), "values")
    assert (found.verdict, found.causes[0]) == ("fail", fault.cause.id)


@pytest.mark.slow
def test_4_bits_leave_no_room_for_a_wrong_name():
    def clipped(plain, name, *arguments):  # much like a smaller attention scale
        output = plain(name, *arguments)
        return output.clip(-1, 1) if name.endswith(attention.ROLES) else output

    ops = overriding(EMULATIONS["int4"](), linear=clipped)
    found = result(planted("llama", ops=ops, precision="int4"), "values")
    assert (found.verdict, found.causes, "self-attention" in found.message) == ("fail", (), True)


@pytest.mark.slow
def test_2_bits_never_pass():
    port = planted("llama", ops=EMULATIONS["int2"](), precision="int2")
    results = redkey.check(port, claims="numerics", profile="quick").results
    assert [each.verdict for each in results] == ["inconclusive"] * 3


def test_a_near_tie_between_experts_is_no_fault(tmp_path):
    """Unlike designed routers, these have near ties, and this port rounds unlike the emulation."""
    checkpoints.save(tiny_model("mixtral", layers=1, experts=8), tmp_path)
    ties = []

    def load(folder):
        exact = checkpoints.load(folder)
        model = replace(exact, ops=EMULATIONS["tf32"]())

        def forward(ids):
            logits = model.forward(ids)
            ties.append(abs(logits - exact.forward(ids)).max() > 0.1)
            return logits

        return forward

    port = redkey.Port(load, family="mixtral", checkpoint=tmp_path, precision="float16")
    for seed in range(6):
        report = redkey.check(port, claims="numerics.values", profile="quick", seed=seed)
        assert report.results[-1].verdict == "pass"
    assert any(ties)


def test_designed_routers_have_no_near_ties_and_use_every_expert(tmp_path):
    for checkpoint in ReferenceSuite("mixtral", 0).values():
        model, trace = checkpoints.load(checkpoint.write(tmp_path)), {}
        model.forward(**checkpoint.inputs(()), trace=trace)
        for scores in (trace[name] for name in trace if name.endswith("router")):
            gaps = np.diff(np.sort(scores)) / np.ptp(scores, axis=-1, keepdims=True)
            assert gaps.min() > 0.1
            assert len(np.unique(scores.argmax(axis=-1))) == model.config.experts


def test_a_window_of_the_ports_own_size_is_declared_for_it():
    port = planted("mistral", config=tiny("mistral", window=4))
    results = redkey.check(port, claims="causal", profile="quick").results
    found = {each.claim: each.verdict for each in results}
    assert (found["causal.window"], found["causal.reads_past"]) == ("pass", "pass")


@pytest.mark.slow
def test_exported_cases_tell_a_right_port_from_a_wrong_one(tmp_path):
    def within_tolerance(case, kind):
        tensors = load_file(tmp_path / case["file"])
        gap = kind(tmp_path / case["checkpoint"]).forward(tensors["ids"]) - tensors["logits"]
        bound = case["tolerance"]["logits"]["float32"] * np.linalg.norm(tensors["logits"])
        return np.linalg.norm(gap) <= bound

    cases = export(ReferenceSuite("llama", 0), tmp_path)
    plain = [case for case in cases if case["inputs"] == ["ids"] and not case["may_refuse"]]
    assert len(plain) > 10
    assert all(within_tolerance(case, Llama) for case in plain)
    assert not within_tolerance(plain[0], Tiled)
    assert len(np.unique(load_file(tmp_path / "ids/plain.case")["ids"])) == 96
    forms = [case for case in cases if case["checkpoint"].startswith("form-")]
    assert all(case["may_refuse"] for case in forms)
    files = (json.loads(Path(tmp_path, c["checkpoint"], "config.json").read_text()) for c in forms)
    assert {"rope_theta" in file for file in files} == {True, False}
