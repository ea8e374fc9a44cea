"""Ports of architectures that the reference does not have, with transformers as the oracle."""

import json
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import redkey
from redkey_properties.ports.checkpoints.suites import suite_of
from redkey_properties.survey.architectures import ports

pytestmark = pytest.mark.peer

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

SMALL = {
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}


def loader(head="CausalLM", change=lambda model: None, **settings):
    auto = getattr(transformers, f"AutoModelFor{head}" if head else "AutoModel")

    def load(folder):
        model = auto.from_pretrained(folder, **settings).requires_grad_(False)
        change(model)
        return lambda ids, keep: model(ids, attention_mask=keep)

    return load


def check(load, family, claims="numerics", **keywords):
    port = redkey.Port(load, family=family, arrays="torch", **keywords)
    return redkey.check(port, claims=claims, profile="quick").results


def covered_and_not(options):
    assert options.verdict == "pass", options.message
    return options.message.partition("Not covered")[::2]


def test_an_honest_port_passes_every_claim_and_lists_only_options_that_matter():
    results = {result.claim: result for result in check(loader(), "olmo2", claims=())}
    others = {claim for claim, result in results.items() if result.verdict != "pass"}
    assert others == {"numerics.extremes", "positions.given"}
    assert {results[claim].verdict for claim in others} == {"skipped"}
    covered, uncovered = covered_and_not(results["numerics.options"])
    for option in ("rms_norm_eps", "rope_theta", "num_key_value_heads", "tie_word_embeddings"):
        assert option in covered
    assert "attention_dropout" not in covered
    assert not uncovered


@pytest.mark.parametrize("architecture", ["causal/xglm", "causal/qwen2_moe", "causal/mllama"])
def test_an_unusual_architecture_is_its_own_port(architecture):
    """One offsets its positions itself, one zeroes an unused window, and one also reads images."""
    port, _ = ports(architecture)
    results = redkey.check(port, claims="numerics", profile="quick").results
    assert [result.verdict for result in results] == ["pass", "pass", "skipped"]


def test_hidden_states_do_not_cover_the_options_of_the_head():
    """Cohere ties its head by default, and OLMo 2 does not."""
    for family, of_head in {"cohere": "logit_scale", "olmo2": "tie_word_embeddings"}.items():
        covered, uncovered = covered_and_not(check(loader(head=""), family)[1])
        assert "hidden_act" in covered
        assert of_head in uncovered
        assert "tie_word_embeddings" not in covered


@pytest.mark.parametrize(
    ("family", "head", "dtype"),
    [("olmoe", "CausalLM", "bfloat16"), ("distilbert", "MaskedLM", "float16")],
)
def test_half_precision_passes_and_says_what_it_hides(family, head, dtype):
    values, options, _ = check(loader(head, dtype=dtype), family)
    assert values.verdict == "pass", values.message
    assert f"In {dtype}, a fault that moves outputs by less than" in values.message
    assert options.verdict == "pass", options.message


def test_a_gross_fault_does_not_hide_in_half_precision():
    values, *_ = check(loader(dtype="bfloat16", hidden_act="relu"), "olmo2", "numerics.values")
    assert (values.verdict, values.causes[0]) == ("fail", "activation.other")


def test_class_logits_are_recognised_and_compared():
    def abs_for_relu(model):
        model.pre_classifier.register_forward_hook(lambda _, __, y: y.abs())

    honest, *_ = check(loader("SequenceClassification"), "distilbert", "numerics.values")
    assert honest.verdict == "pass", honest.message
    assert "rows of checkpoints" in honest.message
    faulty, *_ = check(
        loader("SequenceClassification", abs_for_relu), "distilbert", "numerics.values"
    )
    assert faulty.verdict == "fail"


def test_a_decoder_may_label_rows_or_tokens():
    for task, head in {"classify": "SequenceClassification", "tag": "TokenClassification"}.items():
        values, *_ = check(loader(head), "phi", "numerics.values", task=task)
        assert values.verdict == "pass", values.message


@pytest.mark.parametrize(
    ("head", "settings"), [("SequenceClassification", {"num_labels": 1}), ("QuestionAnswering", {})]
)
def test_a_score_or_a_span_is_recognised_and_compared(head, settings):
    def negated(model):
        (getattr(model, "qa_outputs", None) or model.classifier).weight.neg_()

    honest, *_ = check(loader(head, **settings), "distilbert", "numerics.values")
    assert (honest.verdict, honest.coverage) == ("pass", ""), honest.message
    faulty, *_ = check(loader(head, negated, **settings), "distilbert", "numerics.values")
    assert faulty.verdict == "fail"


def test_a_lost_special_id_is_named():
    def lose_the_end(model):
        model.get_input_embeddings().weight[model.config.eos_token_id] = 0

    values, *_ = check(loader(change=lose_the_end), "olmo2", "numerics.values")
    assert (values.verdict, values.message.endswith(": 95.")) == ("fail", True)


def misreading(settings):
    """`settings` says what the loader believes, from the file as it is."""

    def load(folder):
        return loader(**settings(json.loads(Path(folder, "config.json").read_text())))(folder)

    return load


@pytest.mark.parametrize(
    ("family", "key", "assumed"),
    [
        ("olmoe", "norm_topk_prob", True),
        ("olmoe", "num_experts_per_tok", 2),
        ("granite", "logits_scaling", 8.0),
    ],
)
def test_a_wrong_default_is_named(family, key, assumed):
    _, options, _ = check(misreading(lambda file: {} if key in file else {key: assumed}), family)
    assert (options.verdict, f"`{key}` left out." in options.message) == ("fail", True)


def test_rotary_parameters_are_also_given_in_their_older_words():
    def new_key_only(file):
        usual = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25}
        return {"rope_parameters": file.get("rope_parameters") or usual}

    _, options, _ = check(misreading(new_key_only), "gpt_neox")
    assert (options.verdict, "`rope_parameters` absent" in options.message) == ("fail", True)


@pytest.mark.parametrize(
    ("family", "older"),
    [
        ("gpt_neox", {"rotary_emb_base": 1e4, "rotary_pct": 0.25}),
        ("gemma3_text", {"rope_theta": 1e6, "rope_local_base_freq": 1e4}),
        ("modernbert", {"global_rope_theta": 1.6e5, "local_rope_theta": 1e4}),
        ("phi3", {"rope_theta": 1e4, "rope_scaling": None}),
        ("qwen3_moe", {"rope_theta": 1e4, "num_experts": 8}),
    ],
)
def test_the_older_words_are_those_of_transformers_4(family, older):
    oracle = suite_of(redkey.Port(loader(), family=family)).ordinary().oracle
    assert older.items() <= oracle.forms[0].edits.items()


def test_a_tiny_copy_keeps_each_kind_of_layer_in_its_place():
    settings = suite_of(redkey.Port(loader(), family="gemma3_text")).ordinary().oracle.settings
    assert settings["layer_types"] == [*["sliding_attention"] * 5, "full_attention"]


def test_only_what_published_checkpoints_rarely_have_may_be_refused():
    options = suite_of(redkey.Port(loader(), family="qwen3_moe")).options()
    rare = {option.name for option in options if option.may_refuse}
    common = {option.name for option in options} - rare
    assert {"norm_topk_prob", "num_experts_per_tok", "num_key_value_heads"} <= common
    assert {"attention_bias", "hidden_act", "use_sliding_window"} <= rare


def test_a_port_of_one_size_or_one_checkpoint(tmp_path):
    config = transformers.Olmo2Config(**SMALL, eos_token_id=2)
    torch.manual_seed(0)
    transformers.Olmo2ForCausalLM(config).save_pretrained(tmp_path)
    for only in ({"config": config.to_dict()}, {"checkpoint": tmp_path}):
        assert [r.verdict for r in check(loader(), "olmo2", **only)] == ["pass", *["skipped"] * 2]
        values, *_ = check(loader(hidden_act="relu"), "olmo2", **only)
        assert values.causes == ("activation.other",)
        with pytest.raises(redkey.UsageError, match=r"family is 'olmo', but .* of a olmo2 model"):
            check(loader(), "olmo", **only)


def test_a_departure_from_an_original_is_named_too():
    def subject(**settings):
        torch.manual_seed(0)
        config = transformers.GraniteConfig(**SMALL, initializer_range=0.2, **settings)
        return redkey.from_transformers(transformers.GraniteForCausalLM(config).eval())

    original = subject(residual_multiplier=0.22)
    report = redkey.check(subject(), against=original, claims="numerics", profile="quick")
    (result,) = report.results
    assert result.causes == ("config.setting",)
    assert "`residual_multiplier`" in " ".join(result.notes)


@pytest.mark.parametrize(
    ("family", "kind"),
    [("cohere", "LayerNorm"), ("olmo", "LayerNorm"), ("umt5", "RMS"), ("gemma", "RMS")],
)
def test_a_norm_is_known_by_what_it_computes(family, kind):
    """Each has a class of its own. UMT5's is called LayerNorm, and OLMo's has no weight."""
    oracle = suite_of(redkey.Port(loader(), family=family)).ordinary().oracle
    ids = {cause.id for cause in oracle.causes} & {"norm.mean_kept", "norm.mean_subtracted"}
    assert ids == {"norm.mean_kept" if kind == "LayerNorm" else "norm.mean_subtracted"}


@pytest.mark.parametrize("name", ["umt6", "Olmo2", "lama"])
def test_an_unknown_family_is_offered_no_near_one(name):
    def message(family):
        with pytest.raises(redkey.UsageError, match="there is no family") as raised:
            redkey.Port(loader(), family=family)
        return str(raised.value).replace(repr(family), "")

    assert message(name) == message("nothing like any")


@pytest.mark.parametrize("family", ["vit", "wav2vec2"])
def test_a_family_that_reads_no_text_is_refused(family):
    with pytest.raises(
        redkey.UsageError, match=f"{family} (does not read text|reads input_values)"
    ):
        check(loader(), family)


def test_exported_cases_hold_for_transformers_and_not_for_t5(shell, tmp_path):
    done = shell("redkey", "export", "umt5", "--out", "cases")
    assert done.returncode == 0, done.stderr
    folder = tmp_path / "cases"
    cases = json.loads((folder / "cases.json").read_text())["cases"]
    assert {"ordinary", "long", "layer_norm_epsilon"} <= {case["checkpoint"] for case in cases}

    @cache
    def load(kind, checkpoint):
        return kind.from_pretrained(folder / checkpoint).requires_grad_(False)

    def holds(case, kind):
        tensors = {name: torch.tensor(x) for name, x in load_file(folder / case["file"]).items()}
        keep = tensors.get("keep", torch.ones_like(tensors["target"], dtype=bool))
        model = load(kind, case["checkpoint"])
        logits = model(tensors["source"], tensors.get("source_keep"), tensors["target"]).logits
        actual, expected = logits[keep].numpy(), tensors["logits"][keep].numpy()
        distance = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
        return distance <= case["tolerance"]["logits"]["float32"]

    assert [c["file"] for c in cases if not holds(c, transformers.AutoModelForSeq2SeqLM)] == []
    assert not holds(cases[0], transformers.T5ForConditionalGeneration)


@pytest.mark.slow
def test_the_survey_checks_architectures_as_their_own_ports(shell, tmp_path):
    # The first has layers without rotation, and the second runs on Llama's class.
    names = ("causal/ergo", "causal/exaone", "masked/albert", "causal/bart")
    only = (f"--only={name}" for name in names)
    done = shell("redkey", "survey", "--as-ports", "-n1", "--json=run.json", *only)
    assert done.returncode == 0, done.stdout + done.stderr
    run = json.loads((tmp_path / "run.json").read_text())
    passed = [result for result in run["results"] if result["verdict"] == "pass"]
    assert [result["claim"] for result in passed] == ["numerics.values", "numerics.options"] * 3
    assert passed[0]["again"].endswith("--as-ports")
    assert [row["architecture"] for row in run["tables"]["unreached"]] == ["causal/bart"]
