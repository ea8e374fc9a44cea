"""A comparison leaves nothing out: heads, special tokens, and weights that were never copied."""

import copy
from dataclasses import replace

import numpy as np
import pytest

import redkey
from redkey_properties.selftest.catalogue import originals

SIZES = {"vocab_size": 96, "hidden_size": 32, "intermediate_size": 48, "initializer_range": 0.2}
SIZES |= {"num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 24}
RANDOM_MODEL = """
def wrap(table):
    return decoder(lambda ids: np.tanh(table[ids].cumsum(axis=1) * np.arange(1, 9)))

table = np.random.normal(size=(20, 8))
"""


def compared(subject, against=None):
    report = redkey.check(subject, against=against, claims="numerics", profile="quick")
    return next(result for result in report.results if result.claim == "numerics.original")


def test_lost_rows_are_named():
    assert "the id 2," in compared(originals.end_tokens_row_lost()).message
    assert "the id 12345," in compared(originals.one_row_of_a_large_table_lost()).message


def test_the_last_line_says_how_much_of_a_large_vocabulary_was_seen(toy_code):
    def forward(ids):
        return toy_code["toy"](ids % 20)

    model, original = (redkey.Decoder(forward, vocab_size=50_000, max_length=8) for _ in range(2))
    report = redkey.check(model, against=original, claims="numerics", profile="quick")
    assert report.ok
    assert "of the 50,000 tokens were compared" in str(report).splitlines()[-1]
    assert not compared(originals.tuned_beside_plain()).coverage


def test_a_token_that_both_refuse_is_no_error(toy_code):
    def forward(ids):
        assert (ids != 7).all()
        return toy_code["toy"](ids)

    model, original = (toy_code["decoder"](forward, special_ids=[7]) for _ in range(2))
    assert compared(model, original).verdict == "pass"
    assert compared(model, toy_code["good"]).verdict == "error"


def test_an_undecided_comparison_is_not_ok(toy_code):
    other = toy_code["decoder"](lambda ids: toy_code["toy"](19 - ids), precision="int2")
    report = redkey.check(other, against=toy_code["good"], profile="quick")
    assert not any(result.verdict.broken for result in report.results)
    assert not report.ok


@pytest.mark.parametrize(("copies", "verdict"), [(True, "pass"), (False, "fail")])
@pytest.mark.parametrize("seed", [0, 1])
def test_only_copied_random_weights_match(project, monkeypatch, copies, verdict, seed):
    project(RANDOM_MODEL + "subject = wrap(table)", "original.py")
    copying = "import original\ntable = original.table.copy()\n" if copies else ""
    monkeypatch.chdir(project(f"{RANDOM_MODEL}{copying}subject = wrap(table)", "port.py"))
    report = redkey.check(
        "port.py:subject", against="./original.py:subject", claims="numerics", seed=seed
    )
    assert [result.verdict for result in report.results] == [verdict]


def test_two_functions_of_one_file_are_not_seeded_alike(project, monkeypatch):
    builders = "port = original = lambda: wrap(np.random.normal(size=(20, 8)))"
    monkeypatch.chdir(project(RANDOM_MODEL + builders))
    assert compared("model.py:port", "./model.py:original").verdict == "fail"


def test_a_model_is_not_held_against_itself(project, monkeypatch, toy_code):
    monkeypatch.chdir(project())
    for model, original in ("model.py:good", "./model.py:good"), (toy_code["good"],) * 2:
        with pytest.raises(redkey.UsageError, match="the original itself"):
            redkey.check(model, against=original)
    report = redkey.check("model.py", against="model.py:good", claims="numerics", profile="quick")
    assert {r.subject: r.verdict for r in report.results} == {"good": "skipped", "leaky": "fail"}


def test_a_head_that_only_one_side_has_is_said_to_be_left_out():
    model = originals.class_scores_negated()
    result = compared(replace(model, task_head=None))
    assert (result.verdict, "task head was not compared" in result.coverage) == ("pass", True)


def with_head(name):
    torch, hf = pytest.importorskip("torch"), pytest.importorskip("transformers")
    torch.manual_seed(0)
    kind = getattr(hf, name)
    if name.startswith("T5"):
        sizes = {"d_model": 32, "d_kv": 16, "d_ff": 48, "num_layers": 1, "num_heads": 2}
        return kind(hf.T5Config(vocab_size=96, decoder_start_token_id=0, **sizes)).eval()
    labels = 2 if "Question" in name else 1 if "Sequence" in name else 5
    return kind(kind.config_class(**SIZES, num_labels=labels)).eval()


@pytest.mark.peer
@pytest.mark.parametrize(
    "name",
    [
        "BertForSequenceClassification",
        "BertForTokenClassification",
        "BertForQuestionAnswering",
        "BertForMultipleChoice",
        "LlamaForSequenceClassification",
        "T5ForSequenceClassification",
    ],
)
def test_a_transformers_head_is_compared(name):
    model = with_head(name)
    original, negated = redkey.from_transformers(model, max_length=24), copy.deepcopy(model)
    *_, last = (weight for weight in negated.parameters() if weight.ndim == 2)
    last.data[-1].neg_()
    half = copy.deepcopy(model).bfloat16()
    assert compared(redkey.from_transformers(negated), original).verdict == "fail"
    assert compared(redkey.from_transformers(half), original).verdict == "pass"


@pytest.mark.peer
def test_a_port_that_returns_tags_is_held_against_the_originals_head():
    model = with_head("BertForTokenClassification")

    def port(sign):
        facts = {"vocab_size": 96, "max_length": 24, "arrays": "torch"}
        return redkey.Encoder(lambda ids: sign * model(ids).logits, **facts)

    verdicts = [compared(port(sign), redkey.from_transformers(model)).verdict for sign in (1, -1)]
    assert verdicts == ["pass", "fail"]


@pytest.mark.peer
def test_an_onnx_files_table_is_read(tmp_path):
    onnx = pytest.importorskip("onnx")
    table = np.random.default_rng(0).normal(size=(30_000, 8)).astype(np.float32)
    facts = {"vocab_size": 30_000, "max_length": 8}
    original = redkey.Encoder(lambda ids: table[ids], parameters={"tokens": table}, **facts)
    lost = np.where(np.arange(30_000)[:, None] == 12_345, 0, table)
    graph = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["" : 17]> g (int64[B,T] input_ids) => (float[B,T,8] y)'
        "{ y = Gather(tokens, input_ids) }"
    )
    graph.graph.initializer.append(onnx.numpy_helper.from_array(lost, "tokens"))
    onnx.save(graph, tmp_path / "model.onnx")
    port = redkey.from_onnx(tmp_path / "model.onnx", kind="encoder", **facts)
    assert "the id 12345," in compared(port, original).message


@pytest.mark.parametrize("tables", [True, False])
def test_a_padding_id_that_starts_a_text_is_compared(tables):
    table = np.random.default_rng(0).normal(size=(20, 8))

    def model(rows):
        known = {"parameters": {"tokens": rows}} if tables else {"start_id": 0}
        return redkey.Decoder(lambda ids: rows[ids], vocab_size=20, max_length=8, pad_id=0, **known)

    lost = np.where(np.arange(20)[:, None] == 0, 1.0, table)
    assert compared(model(table.copy()), model(table)).verdict == "pass"
    assert compared(model(lost), model(table)).causes == ("table.row",)


def test_a_module_is_not_held_against_its_own_file(project, monkeypatch):
    monkeypatch.chdir(project())
    with pytest.raises(redkey.UsageError, match="the original itself"):
        redkey.check("model:good", against="model.py:good")


def test_a_model_that_names_itself_as_its_original_is_refused(project, monkeypatch):
    model = 'redkey.Decoder(lambda ids: ids, vocab_size=20, max_length=8, against="model.py:own")'
    monkeypatch.chdir(project(f"import redkey\nown = {model}"))
    with pytest.raises(redkey.UsageError, match="the original itself"):
        redkey.check("model.py:own")


@pytest.mark.peer
def test_a_reward_model_that_takes_the_end_token_for_padding_fails():
    model = with_head("LlamaForSequenceClassification")
    model.config.pad_token_id, model.config.eos_token_id = 0, 2
    port = copy.deepcopy(model)
    port.config.pad_token_id = 2
    assert compared(*map(redkey.from_transformers, (port, model))).verdict == "fail"


@pytest.mark.peer
@pytest.mark.parametrize(("bias", "verdict"), [(0.1, "fail"), (0, "pass")])
def test_a_pooler_is_compared_once_it_is_trained(bias, verdict):
    model = with_head("BertModel")
    model.pooler.dense.bias.data.fill_(bias)
    port = copy.deepcopy(model)
    port.pooler.dense.weight.data.neg_()
    assert compared(*map(redkey.from_transformers, (port, model))).verdict == verdict
