"""`redkey count`, `redkey run` and `redkey bench`, on tiny checkpoints."""

import json
import re
import sys
from dataclasses import replace

import numpy as np
import pytest
from typer.testing import CliRunner

import redkey
from redkey import cli
from redkey_impl import checkpoints
from redkey_impl.models import tiny_model
from redkey_impl.weights import shapes
from redkey_properties.benchmarks.summary import summarise
from redkey_properties.reference.models import as_subject
from redkey_spec.configs import preset

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "red", "key", "."]


def invoke(*arguments):
    result = CliRunner().invoke(cli.build(), [*map(str, arguments)], catch_exceptions=False)
    return re.sub(" +", " ", result.output)


def checkpoint(folder, family, **changes):
    model = tiny_model(family, **changes)
    checkpoints.save(model, folder)
    (folder / "vocab.txt").write_text("\n".join([*WORDS, *(f"w{n}" for n in range(88))]))
    return model


def test_counting_a_preset():
    printed = invoke("count", "bert-base")
    assert all(n in printed for n in ("85,054,464", "7,087,872", "109,482,240", "110M", "+0.47%"))


def test_counting_experts_says_how_many_parameters_a_token_uses():
    printed = invoke("count", "mixtral-8x7b")
    assert "46,702,792,704" in printed
    assert "12,879,925,248" in printed


def test_a_subject_declares_only_a_window_that_every_layer_has(tmp_path):
    for family, window in (("mistral", 12), ("gemma2", None), ("llama", None)):
        checkpoint(tmp_path, family)
        assert redkey.reference(tmp_path).window == window


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("llama3-8b", {"key_heads": 0}, "key_heads"),
        ("mixtral-8x7b", {"experts": 7}, "experts"),
        ("qwen3-8b", {"family": "llama"}, "norms"),
        ("gemma2-9b", {"family": "llama"}, "norms"),
        ("qwen2.5-7b", {"family": "llama"}, "biases"),
    ],
)
def test_a_decoders_wrong_count_is_explained(name, changes, cause):
    listed = shapes(replace(preset(name), **changes))
    subject = as_subject(tiny_model("llama"), parameters=listed, config=name)
    [result] = redkey.check(subject, claims=["parameters.count"]).results
    assert (result.verdict, result.causes) == ("fail", (f"parameters.{cause}",))


def test_a_list_of_endings_is_no_false_alarm(tmp_path):
    checkpoint(tmp_path, "llama", layers=1, eos_id=5, other_eos_ids=tuple(range(6, 60)))
    assert redkey.check(redkey.reference(tmp_path), claims=["generation"], profile="quick").ok


@pytest.mark.peer
@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3", "gemma2", "mixtral"])
def test_the_count_of_a_decoder_of_transformers_passes(family, tmp_path):
    transformers = pytest.importorskip("transformers")
    checkpoint(tmp_path, family)
    subject = redkey.from_transformers(transformers.AutoModelForCausalLM.from_pretrained(tmp_path))
    [result] = redkey.check(subject, claims=["parameters.count"]).results
    assert result.verdict == "pass"


def test_counting_a_config_names_its_preset_and_what_the_head_changes(tmp_path):
    path = tmp_path / "mine.json"
    path.write_text('{"model_type": "bert", "architectures": ["BertForMaskedLM"]}')
    printed = invoke("count", path)
    for line in ("total 109,514,298", "bert-base", "+ language head 622,650", "- pooler 590,592"):
        assert line in printed


def test_counting_a_checkpoint(tmp_path):
    size = sum(weight.size for weight in checkpoint(tmp_path, "gpt2").weights.values())
    assert f"stored {size:,}" in invoke("count", tmp_path)


def test_counting_a_folder_says_when_it_read_no_weights(tmp_path):
    checkpoint(tmp_path, "gpt2")
    (tmp_path / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    assert "no stored weights were counted" in invoke("count", tmp_path)


def test_a_missing_path_is_not_looked_for_on_the_hub(tmp_path):
    with pytest.raises(redkey.UsageError, match="not a name on the hub"):
        invoke("count", tmp_path / "nothing")
    with pytest.raises(redkey.UsageError, match="not a name on the hub"):
        redkey.reference("./nothing")


def test_the_reference_of_a_folder_knows_its_special_tokens(tmp_path):
    model = checkpoint(tmp_path, "bert")
    subject = redkey.reference(tmp_path)
    assert (subject.mask_id, subject.reserved_ids) == (4, {0, 1, 2, 3, 4})
    assert np.allclose(subject.forward([[5, 6]]), model.forward([[5, 6]]), atol=1e-5)


@pytest.mark.peer
@pytest.mark.parametrize("family", ["bert", "gpt2"])
def test_run_classifies_with_an_encoder_or_a_decoder(family, tmp_path):
    pytest.importorskip("tokenizers")
    model = checkpoint(tmp_path, family, task="classify", labels=("cold", "[b]warm\x1b"))
    logits = model.classify(model.hidden(np.array([[2, 5, 6, 7, 3]])))[0]
    answer = json.loads(invoke("run", tmp_path, "Red key.", "--as-json"))
    cold = next(row["p"] for row in answer if row["label"] == "cold")
    assert cold == pytest.approx(1 / (1 + np.exp(logits[1] - logits[0])), abs=1e-5)
    assert "[b]warm\\x1b" in invoke("run", tmp_path, "Red key.")


@pytest.mark.peer
@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["red key"], r"\[MASK\]"),
        (["red", "--task", "tag"], "tag.*fill, next-sentence, embed"),
        (["red", "--task", "emebd"], "embed"),
        (["red", "--task", "next-sentence"], "next-sentence"),
        (["red " * 70, "--task", "embed"], "72.*64"),
    ],
)
def test_run_refuses_what_it_can_not_do(arguments, words, tmp_path):
    pytest.importorskip("tokenizers")
    checkpoint(tmp_path, "bert")
    with pytest.raises(redkey.UsageError, match=words):
        invoke("run", tmp_path, *arguments)


def test_ratios_are_taken_within_each_turn():
    def sample(side, turn, seconds, peak):
        labels = {"work": "start", "model": "m", "batch": None, "length": None}
        return labels | {"side": side, "turn": turn, "seconds": seconds, "peak_mb": peak}

    tables = summarise(
        [
            *(sample("reference", 0, [1, 1, 9], 10), sample("peer", 0, [4], 20)),
            *(sample("reference", 1, [6], 10), sample("peer", 1, [8], 20)),
        ]
    )
    ratios = {r["work"]: (r["lowest"], r["ratio"], r["highest"]) for r in tables["ratios"]}
    assert ratios == {"start": (0.25, 0.5, 0.75), "peak memory": (0.5, 0.5, 0.5)}
    assert [(r["side"], r["seconds"]) for r in tables["benchmarks"]] == [
        ("peer", 6),
        ("reference", 3.5),
    ]


def timed(folder):
    records = redkey.Report.load(folder / "run.json").tables["benchmarks"]
    assert all(record["seconds"] > 0 for record in records)
    return {(record["work"], record["side"]) for record in records}


@pytest.mark.slow
def test_bench_times_tiny_models_and_the_suite(shell, tmp_path):
    (tmp_path / "conftest.py").write_text("raise SystemExit('not ours')")
    assert shell("redkey", "bench", "--json", "run.json").returncode == 0
    assert timed(tmp_path) == {
        *(
            (work, side)
            for work in ("forward", "cached decoding")
            for side in ("reference", "floor")
        ),
        *(("uncached decoding", "reference"), ("time to a verdict", "reference")),
    }


@pytest.mark.slow
def test_bench_times_a_target_and_names_one_that_it_can_not(shell, project):
    folder = project()
    done = shell("redkey", "bench", "model.py:good", "model.py:gone", "--json", "run.json")
    assert timed(folder) == {("forward", "subject"), ("time to a verdict", "subject")}
    assert done.returncode == 2
    assert "'gone'" in done.stderr


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells a process's peak memory")
def test_bench_shows_the_memory_of_a_verdict_with_an_original(shell, project):
    project()
    done = shell("redkey", "bench", "model.py:good", "--against", "model.py:leaky")
    assert done.returncode == 0, done.stderr
    assert re.search(r"Peak memory, in MB.*time to a verdict", done.stdout, re.DOTALL)


@pytest.mark.peer
@pytest.mark.slow
def test_bench_pairs_a_checkpoint_with_transformers(shell, tmp_path):
    pytest.importorskip("transformers")
    checkpoint(tmp_path / "t5", "t5")
    done = shell("redkey", "bench", "--checkpoint", "t5", "--peers", "--json", "run.json")
    assert done.returncode == 0, done.stderr
    ratios = redkey.Report.load(tmp_path / "run.json").tables["ratios"]
    paired = {record["work"] for record in ratios if record["against"] == "transformers"}
    assert paired >= {"forward", "cached decoding", "start to first output"}
