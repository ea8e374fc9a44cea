"""`redkey run` reads a folder's settings as their libraries do, or refuses them by name.

Those without "transformers" in their name need only the `hub` extra: see `make test-extras`.
"""

import json
import re
import shlex
import subprocess
import sys

import numpy as np
import pytest

import redkey
from redkey import inference
from redkey.inference import generation
from redkey_impl import checkpoints
from redkey_impl.models import tiny_model
from redkey_properties.adapters.checkpoint_tokenizer import CheckpointTokenizer
from redkey_properties.adapters.hub import Checkpoint, NotCached

pytestmark = pytest.mark.peer

_WORDS = "[PAD] [UNK] [CLS] [SEP] [MASK] red key . Red ##s cafe café 東 京 ##京 query :"
WORDS = _WORDS.split()
_BYTES = "<s> <pad> </s> <unk> <mask> <|endoftext|> Ġ a b 1 . Ã © ab Ġab"
BYTES = _BYTES.split()
WORDPIECE = {"vocab.txt": "\n".join(WORDS) + "\n"}
BYTE_LEVEL = {
    "vocab.json": {word: index for index, word in enumerate(BYTES)},
    "merges.txt": "#version: 0.2\na b\nĠ ab\n",
}
CONFIG, ADDED, GENERATION = "tokenizer_config.json", "added_tokens.json", "generation_config.json"
# A family, its files, a text and that text's tokens. A number stands for an added token.
CASES = {
    "wordpiece": ("bert", {}, "Red keys café", "[CLS] red key ##s cafe [SEP]"),
    "cased": ("bert", {CONFIG: {"do_lower_case": False}}, "Red café", "[CLS] Red café [SEP]"),
    "accents": ("bert", {CONFIG: {"strip_accents": False}}, "Café", "[CLS] café [SEP]"),
    "chinese": ("bert", {CONFIG: {"tokenize_chinese_chars": False}}, "東京", "[CLS] 東 ##京 [SEP]"),
    "other marker": ("bert", {CONFIG: {"sep_token": "."}}, "red", "[CLS] red ."),
    "added": ("bert", {ADDED: {"pox": 18, "flu": 17}}, "Pox flu", "[CLS] 18 17 [SEP]"),
    "added, newer": (
        "bert",
        {CONFIG: {"added_tokens_decoder": {"17": {"content": "<e>", "special": True}}}},
        "red<e>",
        "[CLS] red 17 [SEP]",
    ),
    "named": (
        "bert",
        {"special_tokens_map.json": {"additional_special_tokens": ["<e>"]}},
        "red<e>",
        "[CLS] red 17 [SEP]",
    ),
    "roberta": ("roberta", {}, "ab ab", "<s> ab Ġab </s>"),
    "prefix space": ("roberta", {CONFIG: {"add_prefix_space": True}}, "ab", "<s> Ġab </s>"),
    "gpt2": ("gpt2", {}, "ab<|endoftext|>", "ab <|endoftext|>"),
    "bos": ("gpt2", {CONFIG: {"add_bos_token": True}}, "ab", "<|endoftext|> ab"),
}


@pytest.fixture(autouse=True)
def _tokenizers():
    pytest.importorskip("tokenizers")


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(
            content if type(content) is str else json.dumps(content), "utf-8"
        )


def make(folder, family, files=None, **changes):
    model = tiny_model(family, **changes)
    checkpoints.save(model, folder)
    write(folder, (WORDPIECE if family == "bert" else BYTE_LEVEL) | (files or {}))
    return model


def ids_of(family, tokens):
    words = WORDS if family == "bert" else BYTES
    return [words.index(token) if token in words else int(token) for token in tokens.split()]


@pytest.mark.parametrize("name", CASES)
def test_each_setting_of_a_tokenizer_is_honoured(name, tmp_path):
    family, files, text, tokens = CASES[name]
    make(tmp_path, family, files)
    assert CheckpointTokenizer(Checkpoint(tmp_path)).encode(text).ids == ids_of(family, tokens)


@pytest.mark.parametrize("name", CASES)
def test_transformers_gives_the_same_ids_and_we_read_what_it_saves(name, tmp_path):
    family, files, text, tokens = CASES[name]
    make(tmp_path, family, files)
    theirs = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(tmp_path)
    assert theirs(text).input_ids == ids_of(family, tokens)
    assert (
        CheckpointTokenizer(Checkpoint(tmp_path)).encode(text, text).ids
        == theirs(text, text).input_ids
    )
    theirs.save_pretrained(tmp_path / "saved")
    assert CheckpointTokenizer(Checkpoint(tmp_path / "saved")).encode(text).ids == ids_of(
        family, tokens
    )


@pytest.mark.parametrize(
    ("family", "setting", "text"),
    [("bert", {"do_lower_case": False}, "Red"), ("roberta", {"add_prefix_space": True}, "ab")],
)
def test_a_setting_overrules_tokenizer_json_as_in_transformers(family, setting, text, tmp_path):
    auto = pytest.importorskip("transformers").AutoTokenizer
    make(tmp_path, family)
    auto.from_pretrained(tmp_path).save_pretrained(tmp_path)
    before = CheckpointTokenizer(Checkpoint(tmp_path)).encode(text).ids
    write(tmp_path, {CONFIG: json.loads((tmp_path / CONFIG).read_text()) | setting})
    after = CheckpointTokenizer(Checkpoint(tmp_path)).encode(text).ids
    assert before != after == auto.from_pretrained(tmp_path)(text).input_ids


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({CONFIG: {"split_special_tokens": True}}, "split_special_tokens"),
        ({CONFIG: {"auto_map": {"AutoTokenizer": ["own.Own", None]}}}, "auto_map"),
        ({CONFIG: {"tokenizer_class": "BertJapaneseTokenizer"}}, "BertJapaneseTokenizer"),
        ({ADDED: {f"t{n}": n for n in range(17, 120)}}, "'t119' the id 119.*only 96 tokens"),
        ({"tokenizer.json": {"model": 1}}, "damaged"),
    ],
)
def test_a_tokenizer_that_can_not_be_followed_is_refused(files, words, tmp_path):
    make(tmp_path, "bert", files)
    with pytest.raises(redkey.UsageError, match=words):
        inference.run(tmp_path, "t119 [MASK]")


@pytest.mark.slow
def test_the_command_in_a_refusal_converts_the_folder_with_transformers(tmp_path):
    pytest.importorskip("transformers")
    make(folder := tmp_path / "my model", "qwen2", {CONFIG: {"tokenizer_class": "Qwen2Tokenizer"}})
    with pytest.raises(redkey.UsageError) as refusal:
        inference.run(folder, "ab")
    _, *arguments = shlex.split(str(refusal.value).splitlines()[-1])
    subprocess.run([sys.executable, *arguments], check=True)
    assert inference.run(folder, "ab", count=1)[0]["text"].startswith("ab")


@pytest.mark.parametrize(
    ("family", "text", "pieces"),
    [
        ("bert", " Keys.  ☃x\tcafé ", "Key +s . ☃x café"),
        ("roberta", "ab aé1..", "ab _ a +é +é 1 . +."),
    ],
)
def test_each_token_is_found_in_its_text_and_in_its_word(family, text, pieces, tmp_path):
    make(tmp_path, family)
    tokenizer = CheckpointTokenizer(Checkpoint(tmp_path))
    found = [
        ("+" if tokenizer.continues_word(piece, text) else "")
        + (text[piece.start : piece.end].strip() or "_")
        for piece in tokenizer.pieces(text)
    ]
    assert found == pieces.split()


def test_a_decoder_classifies_at_its_last_token_that_is_not_the_pad(tmp_path):
    make(
        tmp_path, "gpt2", task="classify", labels=("no", "yes"), pad_id=BYTES.index("<|endoftext|>")
    )
    plain, ended = (inference.run(tmp_path, text)[0] for text in ("ab", "ab<|endoftext|>"))
    assert ended == pytest.approx(plain)


def test_a_lone_space_is_no_entity(tmp_path):
    make(tmp_path, "roberta", task="tag", labels=("thing",))
    assert [row["text"] for row in inference.run(tmp_path, "ab   é a")] == ["ab", "é", "a"]


@pytest.mark.parametrize("kind", ["LlamaTokenizer", "PreTrainedTokenizerFast"])
def test_an_older_sentencepiece_conversion_is_read_as_transformers_reads_it(kind, tmp_path):
    auto = pytest.importorskip("transformers").AutoTokenizer
    ids = {word: index for index, word in enumerate(["<unk>", "<s>", "</s>", "▁", "a", "▁a"])}
    spaces = [
        {"type": "Prepend", "prepend": "▁"},
        {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
    ]
    definition = {
        "version": "1.0",
        "added_tokens": [],
        "normalizer": {"type": "Sequence", "normalizers": spaces},
        "model": {"type": "BPE", "vocab": ids, "merges": ["▁ a"]},
    }
    write(tmp_path, {"tokenizer.json": definition, CONFIG: {"tokenizer_class": kind}})
    theirs = auto.from_pretrained(tmp_path)(" a", "a")
    ours = CheckpointTokenizer(Checkpoint(tmp_path)).encode(" a", "a")
    assert ours.ids == theirs.input_ids
    assert any(ours.segments) == ("token_type_ids" in theirs)


def sentence_files(pooling=None, transformer=None, model=None, last="Normalize"):
    steps = {"": "Transformer", "pool": "Pooling", "last": last}
    return {
        "modules.json": [
            {"path": path, "type": f"sentence_transformers.models.{kind}"}
            for path, kind in steps.items()
        ],
        "pool/config.json": {"pooling_mode_mean_tokens": pooling is None} | (pooling or {}),
        "sentence_bert_config.json": transformer or {},
        "config_sentence_transformers.json": model or {},
        CONFIG: {"do_lower_case": False},
    }


PROMPT = {"prompts": {"ask": "query: "}, "default_prompt_name": "ask"}


@pytest.mark.parametrize(
    ("files", "tokens", "pooled"),
    [
        (sentence_files(), "Red key .", slice(None)),
        (sentence_files({"pooling_mode": "cls"}), "Red key .", slice(1)),
        (sentence_files({"pooling_mode_lasttoken": True}), "Red key .", slice(-1, None)),
        (sentence_files(transformer={"max_seq_length": 4}), "Red key", slice(None)),
        (sentence_files(transformer={"do_lower_case": True}), "red key .", slice(None)),
        (sentence_files() | {CONFIG: {"model_max_length": 3}}, "red", slice(None)),
        (sentence_files(model=PROMPT), "query : Red key .", slice(None)),
    ],
)
def test_each_step_of_an_embedding_folder_is_taken(files, tokens, pooled, tmp_path):
    model = make(tmp_path, "bert", files, task="embed")
    mean = model.hidden(np.array([ids_of("bert", f"[CLS] {tokens} [SEP]")]))[0, pooled].mean(0)
    [answer] = inference.run(tmp_path, "Red key.")
    assert np.allclose(answer["vector"], mean / np.linalg.norm(mean), atol=1e-5)


def test_a_vector_is_cut_after_it_is_normalised_and_a_decoder_embeds_by_default(tmp_path):
    make(tmp_path, "gpt2", sentence_files(), task="embed")
    [whole] = inference.run(tmp_path, "ab")
    write(tmp_path, sentence_files(model={"truncate_dim": 5}))
    assert inference.run(tmp_path, "ab") == [{"vector": whole["vector"][:5]}]


@pytest.mark.parametrize(
    ("files", "words"),
    [
        (sentence_files(last="Dense"), "Dense"),
        (sentence_files({"pooling_mode": "median"}), "median"),
        (sentence_files({"pooling_mode": ["cls", "mean"]}), "cls and mean"),
        (sentence_files({"include_prompt": False}, model=PROMPT), "include_prompt"),
        (sentence_files(transformer={"tokenizer_args": {"a": 1}}), "tokenizer_args"),
        (sentence_files(transformer={"max_seq_length": "8"}), "max_seq_length"),
        (sentence_files(model={"model_type": "SparseEncoder"}), "SparseEncoder"),
        (sentence_files(model={"default_prompt_name": "gone"}), "gone"),
    ],
)
def test_any_other_step_is_refused_by_name(files, words, tmp_path):
    make(tmp_path, "bert", files, task="embed")
    with pytest.raises(redkey.UsageError, match=words):
        inference.run(tmp_path, "red")


def test_writing_ends_where_generation_config_says(tmp_path):
    model = make(tmp_path, "gpt2", vocab_size=len(BYTES), eos_id=None)
    [[first]] = model.generate(np.array([ids_of("gpt2", "ab")]), 1).tolist()
    assert inference.run(tmp_path, "ab", count=1) != [{"text": "ab"}]
    write(tmp_path, {GENERATION: {"eos_token_id": [0, first]}})
    assert inference.run(tmp_path, "ab") == [{"text": "ab"}]


def writer(folder, family, settings, name=GENERATION):
    """A checkpoint whose ids are spelt as words, and a function that gives those it writes."""
    words = {"vocab.txt": "\n".join(["[UNK]", "[CLS]", "[SEP]", *map(str, range(3, 24))])}
    make(folder, family, words, vocab_size=24, eos_id=4, pad_id=0)
    stored = json.loads((folder / "config.json").read_text())
    ids = {key: stored.get(key) for key in ("eos_token_id", "decoder_start_token_id")}
    write(folder, {name: (stored if name == "config.json" else ids) | settings})
    return lambda text="5 6 5", **wishes: inference.run(folder, text, **wishes)[0]["text"]


BEAMS = {"num_beams": 3, "eos_token_id": [4, 7, 9, 11, 13]}
HONOURED = [
    {"max_new_tokens": 5, "max_length": 9},
    {"max_length": 9, "forced_eos_token_id": 4},
    {"repetition_penalty": 1.7},
    {"no_repeat_ngram_size": 1},
    {"no_repeat_ngram_size": 2, "forced_bos_token_id": 8, "begin_suppress_tokens": [*range(9, 24)]},
    {
        "suppress_tokens": [*range(12, 24)],
        "bad_words_ids": [[4], [8], *([n, n] for n in range(24))],
    },
    {"eos_token_id": [*range(8, 24)], "min_length": 9},
    {"eos_token_id": [*range(8, 24)], "min_length": 9, "min_new_tokens": 2},
    {"decoder_start_token_id": None, "bos_token_id": 12, "typical_p": 0.2, "temperature": 9.0},
    {"do_sample": True, "top_k": 1, "repetition_penalty": 3.0},
    {"num_beams": 4, "eos_token_id": 0},
    BEAMS | {"length_penalty": 0.0},
    BEAMS | {"length_penalty": 2.0},
    BEAMS | {"length_penalty": 2.0, "early_stopping": True},
    BEAMS | {"length_penalty": 2.0, "early_stopping": "never"},
    BEAMS | {"repetition_penalty": 2.0, "renormalize_logits": True, "min_length": 12},
    BEAMS | {"no_repeat_ngram_size": 2, "forced_bos_token_id": 8, "forced_eos_token_id": 4},
]


@pytest.mark.parametrize("family", ["gpt2", "bart"])
@pytest.mark.parametrize("settings", HONOURED, ids=lambda settings: "-".join(settings))
def test_generation_settings_give_the_text_that_transformers_writes(family, settings, tmp_path):
    transformers, torch = pytest.importorskip("transformers"), pytest.importorskip("torch")
    ours = writer(tmp_path, family, {"max_length": 18} | settings)
    kind = "AutoModelForCausalLM" if family == "gpt2" else "AutoModelForSeq2SeqLM"
    model = getattr(transformers, kind).from_pretrained(tmp_path)
    tokenizer, endings = (
        CheckpointTokenizer(Checkpoint(tmp_path)),
        model.generation_config.eos_token_id,
    )
    for text in ("5 6 5", "3", "6 3 3 6"):
        prompt = torch.tensor([tokenizer.encode(text).ids])
        [row] = model.generate(prompt, attention_mask=torch.ones_like(prompt)).tolist()
        row = row[family == "bart" :]
        assert ours(text) == tokenizer.decode(row[:-1] if np.isin(row[-1], endings) else row)


def test_every_generation_setting_of_transformers_is_accounted_for():
    keys = set(pytest.importorskip("transformers").GenerationConfig().to_dict())
    keys -= {*generation.kinds(2), *generation.SAMPLING, *generation.LACKING}
    keys -= {*generation.LACKING_IN_SAMPLING, "transformers_version"}
    # Speed, what else is returned, the ids, and what matters only beside a refused key.
    same_text = (
        "assistant|lookbehind|lookup|matching|speculation|mtp|cache|compile|batching|memory|prefill"
        "|^_|^output_|^return_|remove_invalid|^(pad|bos|eos|decoder_start)_token_id|diversity"
    )
    assert not [key for key in keys if not re.search(same_text, key)]


@pytest.mark.parametrize("name", [GENERATION, "config.json"])
def test_a_checkpoint_samples_as_it_asks_unless_the_user_overrules_it(name, tmp_path):
    asked = {"temperature": 5.0, "top_p": 0.9}
    ours = writer(tmp_path, "gpt2", {"do_sample": True, "eos_token_id": 0} | asked, name)
    greedy = ours(plain=True)
    assert greedy != ours() == ours(plain=True, sampling=asked) != ours(seed=1)
    assert ours(sampling={"top_k": 2}) == ours(plain=True, sampling=asked | {"top_k": 2})
    assert ours(sampling={"temperature": 0}) == greedy


@pytest.mark.parametrize(
    "settings",
    [
        {"stop_strings": ["."]},
        {"num_return_sequences": 2},
        {"do_sample": True, "typical_p": 0.5},
        {"do_sample": True, "num_beams": 2},
        {"do_sample": True, "top_p": 7},
        {"num_beams": "4"},
        {"suppress_tokens": [24]},
        {"bad_words_ids": [[]]},
        {"max_length": 3},
    ],
    ids=str,
)
def test_any_other_generation_setting_is_refused_by_name(settings, tmp_path):
    ours = writer(tmp_path, "gpt2", settings)
    with pytest.raises(redkey.UsageError, match=list(settings)[-1]):
        ours()
    assert ours(plain=True)


def test_an_older_token_file_that_may_exist_is_not_done_without(tmp_path):
    class PartlyCached(Checkpoint):
        def find(self, name):
            if name == ADDED:
                raise NotCached(name)
            return super().find(name)

    write(tmp_path, {"tokenizer.json": {}})
    with pytest.raises(NotCached, match=ADDED):
        CheckpointTokenizer(PartlyCached(tmp_path))


def test_a_cache_that_holds_only_some_files_is_not_taken_as_whole(shell, tmp_path, monkeypatch):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    download = pytest.importorskip("huggingface_hub").hf_hub_download
    whole = inference.run(name, "red key")
    assert np.linalg.norm(whole[0]["vector"]) == pytest.approx(1)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert json.loads(shell("redkey", "run", name, "red key", "--as-json").stdout) == whole

    model, commit = tmp_path / "hub" / f"models--{name.replace('/', '--')}", "a" * 40
    (model / "snapshots" / commit).mkdir(parents=True)
    write(model, {"refs/main": commit})
    for file in ("config.json", "model.safetensors", "tokenizer.json", CONFIG):
        (model / "snapshots" / commit / file).symlink_to(download(name, file))
    monkeypatch.setenv("HF_HUB_CACHE", str(model.parent))
    done = shell("redkey", "run", name, "red key")
    assert done.returncode == 2
    assert "modules.json" in done.stderr
