"""CTranslate2 folders as targets. They are converted here, from tiny models of transformers."""

import json
import shutil
import sys
from copy import deepcopy
from functools import cache

import numpy as np
import pytest

import redkey
from redkey.targets.loading import Loading, load
from redkey_properties.adapters.ctranslate2_folder import subject as adapter

pytestmark = pytest.mark.peer

VOCAB, LENGTH = 48, 24
WORDS = ["<pad>", "</s>", "<s>", "<unk>", *(f"w{n}" for n in range(4, VOCAB))]
SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
STACK = SIZES | {"max_position_embeddings": LENGTH, "initializer_range": 0.15}
FAMILIES = {
    "bert": ("AutoModel", STACK | {"intermediate_size": 64}),
    "gpt2": ("AutoModelForCausalLM", STACK),
    "llama": ("AutoModelForCausalLM", STACK | {"intermediate_size": 64, "num_key_value_heads": 1}),
    "t5": ("AutoModelForSeq2SeqLM", SIZES | {"d_kv": 16, "d_ff": 64, "decoder_start_token_id": 0}),
}
SIDES = {"layers": 2, "attention_heads": 2, "ffn_dim": 64}
BOTH = {f"{side}_{key}": size for side in ("encoder", "decoder") for key, size in SIDES.items()}
BOTH |= {"d_model": 32, "max_position_embeddings": LENGTH, "init_std": 0.15}
# Their converters each treat the start token, the vocabulary or the positions in their own way.
TRANSLATORS = {
    "marian": {"pad_token_id": VOCAB - 1, "decoder_start_token_id": VOCAB - 1},
    "m2m_100": {"pad_token_id": 1, "eos_token_id": 0, "decoder_start_token_id": 0},
    "mbart": {"normalize_before": True},
    "pegasus": {"normalize_before": True, "normalize_embedding": False},
}
OTHER_WORDS = {"marian": ["w0", *WORDS[1:-1], "<pad>"], "m2m_100": ["</s>", "<pad>", *WORDS[2:]]}


@pytest.fixture(scope="module")
def convert(tmp_path_factory):
    """`convert(family, quantization)` gives the folder, and the model that it was made from."""
    ctranslate2, tokenizers, torch, transformers = map(
        pytest.importorskip, ("ctranslate2", "tokenizers", "torch", "transformers")
    )

    @cache
    def converted(family, quantization=None):
        torch.manual_seed(0)
        folder = tmp_path_factory.mktemp(family)
        loader, sizes = FAMILIES.get(family) or (
            "AutoModelForSeq2SeqLM",
            BOTH | TRANSLATORS[family],
        )
        ids = {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2}
        config = transformers.AutoConfig.for_model(family, vocab_size=VOCAB, **ids | sizes)
        model = getattr(transformers, loader).from_config(config).eval()
        model.save_pretrained(folder)
        listed = OTHER_WORDS.get(family, WORDS)
        words = tokenizers.models.WordLevel({word: n for n, word in enumerate(listed)}, "<unk>")
        names = dict(zip(("pad_token", "eos_token", "bos_token", "unk_token"), WORDS, strict=False))
        tokenizer = tokenizers.Tokenizer(words)
        transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **names).save_pretrained(
            folder
        )
        converter = ctranslate2.converters.TransformersConverter(str(folder))
        converter.convert(str(folder / "converted"), quantization=quantization)
        return folder / "converted", model

    return converted


@pytest.fixture
def copy(convert, tmp_path):
    return shutil.copytree(convert("t5")[0], tmp_path / "copy")


def subject_of(folder, **declared):
    return load(str(folder), Loading(declared))[0]


def passed(subject, **options):
    report = redkey.check(subject, profile="quick", **options)
    assert report.ok, str(report)
    return {result.claim for result in report.results if result.verdict == "pass"}


@pytest.mark.parametrize("family", FAMILIES)
def test_outputs_are_the_originals(convert, family):
    import torch

    folder, model = convert(family)
    ids, keep = np.array([[5, 9, 1, 30, 47], [7, 8, 20, 4, 6]]), np.arange(5) < [[5], [3]]
    target = np.array([[0, 11, 1, 12], [0, 40, 41, 42]])  # an end token in it ends nothing
    given = {"decoder_input_ids": torch.tensor(target)} if family == "t5" else {}
    due = model(torch.tensor(ids), attention_mask=torch.tensor(keep), **given)[0].detach().numpy()
    if family == "t5":
        outputs = subject_of(folder).forward(ids, target, keep)
    else:
        outputs, due = subject_of(folder).forward(ids, keep)[keep], due[keep]
    np.testing.assert_allclose(outputs, due, atol=1e-4)


@pytest.mark.parametrize(
    ("family", "kind", "length", "claims"),
    [
        ("bert", redkey.Encoder, LENGTH, {"bidirectional.both_sides", "segments.matter"}),
        ("gpt2", redkey.Decoder, LENGTH, {"causal.no_future", "generation.batch"}),
        ("t5", redkey.EncoderDecoder, 512, {"causal.reads_past", "generation.greedy"}),
    ],
)
def test_a_folder_conforms(convert, family, kind, length, claims):
    subject = subject_of(folder := convert(family)[0])
    assert (type(subject), subject.vocab_size, subject.max_length) == (kind, VOCAB, length)
    assert subject.precision is None
    assert subject.reserved_ids >= {1, 3, 0 if family == "t5" else 2}  # T5 starts with its pad
    assert passed(str(folder)) >= {"batch.alone", "padding.alone", *claims}


@pytest.mark.parametrize(("quantization", "precision"), [("float16",) * 2, ("int8", "int8-rows")])
def test_a_smaller_format_conforms(convert, quantization, precision):
    subject = subject_of(convert("llama", quantization)[0], max_length=LENGTH)
    assert (subject.precision, subject.max_length) == (precision, LENGTH)
    original = f"hf:{convert('llama', quantization)[0].parent}"
    assert passed(subject, against=original) >= {"causal.no_future", "numerics.original"}


@pytest.mark.parametrize("quantization", [None, "int8"])
def test_a_folder_with_another_activation_fails_against_its_checkpoint(
    convert, quantization, tmp_path
):
    folder, _ = convert("llama", quantization)
    original = shutil.copytree(folder.parent, tmp_path / "original")
    config = json.loads((original / "config.json").read_text())
    (original / "config.json").write_text(json.dumps(config | {"hidden_act": "relu"}))
    options = {"against": f"hf:{original}", "claims": "numerics", "profile": "quick"}
    (result,) = redkey.check(str(folder), **options).results
    assert result.verdict == "fail"
    assert "silu" in " ".join(result.notes).lower()


@pytest.mark.parametrize(
    ("processor", "mkl", "warned"),
    [
        ("AuthenticAMD avx2", None, True),
        ("AuthenticAMD avx2", "1", False),
        ("AuthenticAMD avx2 avx512_vnni", None, False),
        ("GenuineIntel avx2", None, False),
        ("GenuineIntel avx2", "0", True),
    ],
)
def test_a_processor_on_which_int8_overflows_is_warned_of(
    convert, processor, mkl, warned, tmp_path, monkeypatch, recwarn
):
    folder, _ = convert("llama", "int8")
    subject_of(folder)  # the library reads its variable once, and must do so before it is changed
    (tmp_path / "cpuinfo").write_text(processor)
    monkeypatch.setattr(adapter, "_PROCESSOR", tmp_path / "cpuinfo")
    monkeypatch.delenv("CT2_USE_MKL", raising=False)
    if mkl:
        monkeypatch.setenv("CT2_USE_MKL", mkl)
    subject_of(folder)
    assert any("CT2_USE_MKL=1" in str(warning.message) for warning in recwarn) == warned


def test_loading_prints_nothing(convert, capfd):
    folder, _ = convert("llama", "float16")
    capfd.readouterr()
    subject_of(folder)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("family", TRANSLATORS)
def test_a_translator_matches_its_checkpoint(convert, family):
    folder, _ = convert(family)
    claims = ["numerics", "generation", "padding"]
    assert "numerics.original" in passed(str(folder), against=f"hf:{folder.parent}", claims=claims)


@pytest.mark.parametrize("token", [VOCAB - 1, 7], ids=["the start", "a word"])
def test_a_marian_folder_fails_against_a_checkpoint_with_another_row(convert, token):
    folder, model = convert("marian")
    other = deepcopy(model)
    other.get_input_embeddings().weight.data[token, ::2] += 1
    report = redkey.check(str(folder), against=redkey.from_transformers(other), claims="numerics")
    assert [result.verdict for result in report.results] == ["fail"]


def test_a_marian_folder_alone_keeps_its_own_vocabulary(convert):
    subject = subject_of(convert("marian")[0])
    assert subject.forward(np.array([[5, 6]]), np.array([[1, 7]])).shape == (1, 2, VOCAB - 1)


def test_no_marker_is_added_to_a_source(copy):
    source, target = np.array([[5, 6, 7]]), np.array([[0, 8, 9]])
    due = subject_of(copy).forward(source, target)
    config = json.loads((copy / "config.json").read_text())
    markers = {"add_source_bos": True, "add_source_eos": True, "bos_token": "<s>"}
    (copy / "config.json").write_text(json.dumps(config | markers))
    np.testing.assert_array_equal(subject_of(copy).forward(source, target), due)


@pytest.mark.parametrize("source", [[1], [2], [2, 1]])
def test_a_source_of_markers_alone_is_read(convert, source):
    import torch

    folder, model = convert("mbart")
    source, target = np.array([source]), np.array([[5, 8, 9]])
    subject = subject_of(folder)
    target[:, : subject.fixed_start] = subject.start_id or 0
    due = model(torch.tensor(source), decoder_input_ids=torch.tensor(target))[0].detach().numpy()
    np.testing.assert_allclose(subject.forward(source, target), due, atol=1e-4)


def test_a_translator_does_ignore_its_first_token(convert):
    subject = subject_of(convert("t5")[0], fixed_start=False)
    assert not redkey.check(subject, claims="causal.reads_past", profile="quick").ok


def test_a_translator_without_a_start_token_is_given_one(copy):
    fixed = subject_of(copy)
    config = json.loads((copy / "config.json").read_text())
    (copy / "config.json").write_text(json.dumps(config | {"decoder_start_token": None}))
    free = subject_of(copy)
    assert (fixed.fixed_start, fixed.start_id, free.fixed_start) == (True, 0, False)
    source, target = np.array([[5, 6, 7]]), np.array([[0, 8, 9]])
    np.testing.assert_array_equal(free.forward(source, target), fixed.forward(source, target))
    assert passed(free, claims="causal.reads_past") == {"causal.reads_past"}


@pytest.mark.parametrize(
    ("file", "damage", "complaint"),
    [
        ("model.bin", lambda data: data[: len(data) // 2], "damaged"),
        ("model.bin", lambda data: b"version https://git-lfs", "damaged"),
        ("model.bin", lambda data: data.replace(b"TransformerSpec", b"WhisperSpec...."), "text"),
        ("model.bin", lambda data: data.replace(b"/gamma", b"/gimme"), "can't load"),
        ("shared_vocabulary.json", lambda data: data[:-9], "damaged"),
        ("shared_vocabulary.json", lambda data: b"{}", "not a list of tokens"),
    ],
)
def test_a_folder_that_can_not_be_run_is_refused(copy, file, damage, complaint):
    (copy / file).write_bytes(damage((copy / file).read_bytes()))
    with pytest.raises(redkey.UsageError, match=complaint):
        subject_of(copy)


def test_wrong_use_is_named(copy, monkeypatch):
    with pytest.raises(redkey.UsageError, match=r"kind is decoder, but .* Translator"):
        subject_of(copy, kind="decoder")
    with pytest.raises(redkey.UsageError, match=r"has a model\.bin.*hf:FOLDER"):
        subject_of(copy.parent)
    monkeypatch.setitem(sys.modules, "ctranslate2", None)
    with pytest.raises(redkey.UsageError, match=r"\[ctranslate2\]"):
        subject_of(copy)
