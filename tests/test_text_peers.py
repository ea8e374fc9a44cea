"""Texts and pooled answers through real libraries, from targets and with the user's own texts."""

import json

import pytest

import redkey
from redkey_properties.reference.texts import Embedder, byte_pairs, tokenizer_of
from redkey_properties.subjects.own_texts import own_texts

MINI_LM = "sentence-transformers/all-MiniLM-L6-v2"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def broken(report):
    return {result.claim: result.causes for result in report.results if result.verdict.broken}


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("a.txt", '\ufeffone\r\n\r\n "two" \r\n', ["one", ' "two" ']),
        ("a.txt", "a\u2028b\x0cc", ["a\u2028b\x0cc"]),
        ("a.jsonl", '"a\\nb"\n["q", "d"]\n{"text": "t", "id": 1}\n', ["a\nb", ("q", "d"), "t"]),
    ],
)
def test_a_file_of_texts_is_read_as_it_was_saved(name, content, texts, tmp_path):
    (tmp_path / name).write_bytes(content.encode())
    assert list(own_texts(tmp_path / name)) == texts


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", "é".encode("utf-16"), "UTF-8"),
        ("a.txt", "a".encode("utf-16-le"), "UTF-16"),
        ("a.txt", b"\n \n", "no text"),
        ("a.jsonl", b'"a"\nb', "Line 2"),
        ("a.jsonl", b'{"query": "a"}', '"text"'),
        ("a.jsonl", b'"\\ud800"', "surrogate"),
    ],
)
def test_a_file_that_can_not_be_read_is_refused_with_the_cause(name, content, cause, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(redkey.UsageError, match=cause):
        own_texts(tmp_path / name)


@pytest.mark.slow
def test_a_fault_that_only_the_users_text_has_is_found_and_can_be_repeated(tmp_path):
    sound = byte_pairs()
    subject = redkey.Tokenizer(lambda text: sound.encode(text.replace("Zyzzyva", "z")))
    options = {"against": tokenizer_of(sound), "claims": "tokenizer.ids", "profile": "quick"}
    assert redkey.check(subject, **options).ok
    (file := tmp_path / "own.txt").write_text("A Zyzzyva is a weevil.\n")
    failure = redkey.check(subject, texts=file, **options).results[-1]
    assert failure.verdict == "fail"
    assert str(file) in failure.again


def test_quality_is_measured_on_the_users_texts():
    subject = Embedder.tiny().text_model(min_cosine=0.99, texts=["one", "two", "three"])
    report = redkey.check(subject, against=Embedder.tiny().text_model(), claims="text.original")
    assert "3 of your texts" in report.results[-1].coverage


def test_an_original_of_another_kind_is_refused():
    with pytest.raises(redkey.UsageError, match="must be a TextModel"):
        redkey.check(Embedder.tiny().text_model(), against=tokenizer_of(byte_pairs()))


@pytest.mark.peer
def test_both_published_pairs_are_found_with_nothing_declared():
    download = pytest.importorskip("huggingface_hub").hf_hub_download
    pytest.importorskip("transformers")
    report = redkey.check(download(SMOL, "tokenizer.json"), against=f"hf:{SMOL}")
    assert broken(report) == {"tokenizer.ids": ("tokenizer.class",)}
    files = "config.json", "tokenizer.json", "onnx/model.onnx"
    *_, graph = (download("Xenova/all-MiniLM-L6-v2", file) for file in files)
    report = redkey.check(graph, against=f"hf:{MINI_LM}", claims="tokenizer")
    assert broken(report) == {"tokenizer.ids": ("text.limit",)}


@pytest.mark.peer
def test_a_sentence_transformer_agrees_with_its_checkpoint_and_lends_its_steps():
    model = pytest.importorskip("sentence_transformers").SentenceTransformer(MINI_LM)
    options = {"claims": "text.original", "profile": "quick"}
    assert redkey.check(model, against=f"ref:{MINI_LM}", **options).ok

    def first_token(texts):
        states = model.encode(texts, output_value="token_embeddings")
        return [each[0] / each[0].norm() for each in states]

    report = redkey.check(redkey.TextModel(first_token, against=model), **options)
    assert broken(report) == {"text.original": ("pooling.other",)}


@pytest.fixture
def classifier(tmp_path):
    """A tiny reranker, and its folder."""
    torch, hf = pytest.importorskip("torch"), pytest.importorskip("transformers")
    tokenizer = hf.AutoTokenizer.from_pretrained(MINI_LM)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = hf.BertConfig(
        intermediate_size=16,
        max_position_embeddings=64,
        num_labels=1,
        initializer_range=0.3,
        **sizes,
    )
    torch.manual_seed(0)
    model = hf.BertForSequenceClassification(config).eval()
    for part in model, tokenizer:
        part.save_pretrained(tmp_path / "original")
    return model, tmp_path / "original"


@pytest.mark.peer
def test_a_classifier_is_a_pooled_target_and_its_text_side_is_compared(classifier):
    _, folder = classifier
    claims = ["pooled", "padding", "numerics", "text.original", "tokenizer.pairs"]
    report = redkey.check(f"ref:{folder}", against=f"hf:{folder}", claims=claims, profile="quick")
    assert report.ok, report
    held = {
        (r.subject.removeprefix(str(folder)), r.claim) for r in report.results if r.verdict.held
    }
    assert held >= {
        (" pooled", "pooled.reads"),
        (" pooled", "numerics.original"),
        (" texts", "text.original"),
        (" tokenizer", "tokenizer.pairs"),
    }


@pytest.mark.peer
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:Converting a tensor")
def test_an_onnx_classifier_is_pooled_and_its_tokenizer_is_compared(classifier, tmp_path):
    pytest.importorskip("onnxruntime")
    torch, (model, folder) = pytest.importorskip("torch"), classifier
    names, ids = ["input_ids", "attention_mask", "token_type_ids"], torch.ones(2, 3, dtype=int)
    axes = {name: {0: "batch", 1: "length"} for name in names} | {"logits": {0: "batch"}}
    options = {"input_names": names, "output_names": ["logits"], "dynamic_axes": axes}
    inputs = ids, torch.tensor([[1, 1, 1], [1, 1, 0]]), 0 * ids
    torch.onnx.export(model, inputs, graph := tmp_path / "model.onnx", dynamo=False, **options)
    (tmp_path / "config.json").write_bytes((folder / "config.json").read_bytes())
    definition = json.loads((folder / "tokenizer.json").read_text()) | {"truncation": None}
    definition["normalizer"]["lowercase"] = False
    (tmp_path / "tokenizer.json").write_text(json.dumps(definition))
    assert isinstance(redkey.from_onnx(graph), redkey.Pooled)
    report = redkey.check(graph, against=f"hf:{folder}", profile="quick")
    assert broken(report) == {"tokenizer.ids": ("text.lowercase_lost",)}
    assert [r.verdict for r in report.results if r.claim == "numerics.original"] == ["pass"]
