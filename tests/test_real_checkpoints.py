"""The reference on published checkpoints: known answers, the noise rule, and the tasks."""

import shutil

import numpy as np
import pytest

import redkey
from redkey import inference
from redkey_impl.checkpoints.files import read_json
from redkey_properties.adapters import hub
from redkey_properties.adapters.checkpoint_tokenizer import CheckpointTokenizer
from redkey_properties.adapters.vocabulary import special_tokens
from redkey_spec.configs.counts import count
from redkey_spec.configs.presets import preset

pytestmark = pytest.mark.peer

BERT, ROBERTA = "google-bert/bert-base-uncased", "FacebookAI/roberta-base"
GPT2, BART = "openai-community/gpt2", "facebook/bart-base"
T5, FLAN = "google-t5/t5-small", "google/flan-t5-small"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SENTENCE = (
    "the transformer decoder is responsible for generating the output sequence "
    "one token at a time using the encoder output and the previously generated tokens"
)


def files_of(name):
    pytest.importorskip("huggingface_hub")
    pytest.importorskip("tokenizers")
    try:
        return hub.locate(name)
    except redkey.UsageError as error:
        pytest.skip(str(error))


def folder_of(name):
    return files_of(name).folder


def tokens(name, *texts):
    tokenizer = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(name)
    return tokenizer.convert_ids_to_tokens(CheckpointTokenizer(files_of(name)).encode(*texts).ids)


def run(name, *texts, **options):
    return inference.run(files_of(name).hub_name, *texts, **options)


def peer(kind, name):
    transformers = pytest.importorskip("transformers")
    model = getattr(transformers, kind).from_pretrained(folder_of(name), dtype="float32")
    return model.requires_grad_(False), transformers.AutoTokenizer.from_pretrained(name)


@pytest.mark.parametrize(
    ("name", "mask", "known"),
    [
        (BERT, "[MASK]", {"paris": 0.416788, "lille": 0.071417, "lyon": 0.063393}),
        (ROBERTA, "<mask>", {"Paris": 0.903623, "Lyon": 0.080292, "Nice": 0.004803}),
    ],
)
def test_filling_a_mask(name, mask, known):
    answer = run(name, f"The capital of France is {mask}.")
    assert {row["token"]: row["p"] for row in answer[:3]} == pytest.approx(known, abs=2e-5)


@pytest.mark.parametrize(
    ("second", "label", "margin"),
    [
        ("He bought a gallon of milk.", "follows", 6.073408 + 5.610633),
        ("Penguins are flightless birds.", "random", 3.794552 + 6.837492),
    ],
)
def test_next_sentence(second, label, margin):
    likely, unlikely = run(BERT, "The man went to the store.", second)
    assert likely["label"] == label
    assert np.log(likely["p"] / unlikely["p"]) == pytest.approx(margin, abs=1e-3)


@pytest.mark.parametrize(
    ("name", "text", "known"),
    [
        (GPT2, "Hello, my dog is", "Hello, my dog is a little bit of a mess. I'm not"),
        (T5, "translate English to German: That is good.", "Das ist gut."),
        (T5, "cola sentence: The course is jumping well.", "acceptable"),
        (
            T5,
            "Thank you <extra_id_0> me to your party <extra_id_1>",
            "<extra_id_0> for inviting<extra_id_1>.",
        ),
        (FLAN, "translate English to German: That is good.", "Das ist gut."),
        (BART, "The capital of France is <mask>.", "The capital of France is Paris."),
    ],
)
def test_writing(name, text, known):
    assert run(name, text, count=10) == [{"text": known}]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kind"),
    [
        *((name, "AutoModelForMaskedLM") for name in (BERT, ROBERTA)),
        *((name, "AutoModelForCausalLM") for name in (GPT2, SMOLLM2)),
        *((name, "AutoModelForSeq2SeqLM") for name in (T5, FLAN, BART)),
    ],
)
def test_transformers_agrees_within_the_noise(name, kind):
    model, tokenizer = peer(kind, name)
    ids = tokenizer(" ".join([SENTENCE] * 7), return_tensors="pt")["input_ids"][:, :160]
    targets = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    theirs, inputs = model(ids, **targets).logits.numpy(), [ids.numpy()] * (1 + len(targets))
    truth = redkey.reference(folder_of(name), "float64").forward(*inputs)
    noise = np.linalg.norm(redkey.reference(folder_of(name)).forward(*inputs) - truth)
    assert np.linalg.norm(theirs - truth) <= 4 * noise < 1e-3 * np.linalg.norm(truth)


def test_tagging_entities():
    name, text = "dslim/bert-base-NER", "Angela Merkel flew to Reykjavik for the United Nations."
    model, tokenizer = peer("AutoModelForTokenClassification", name)
    pipeline = pytest.importorskip("transformers").pipeline
    theirs = pipeline("ner", model, tokenizer=tokenizer, aggregation_strategy="first")(text)
    assert len(theirs) == 3
    assert run(name, text) == [
        {"text": it["word"], "label": it["entity_group"], "p": pytest.approx(it["score"], abs=1e-5)}
        for it in theirs
    ]


def test_extracting_an_answer():
    name, passage = "deepset/bert-base-cased-squad2", "The door opens with the small red key."
    model, tokenizer = peer("AutoModelForQuestionAnswering", name)
    inputs = tokenizer("What opens the door?", passage, return_tensors="pt")
    output = model(**inputs)
    span = inputs["input_ids"][0, output.start_logits.argmax() : output.end_logits.argmax() + 1]
    assert "red key" in tokenizer.decode(span)
    assert run(name, "What opens the door?", passage)[0]["answer"] == tokenizer.decode(span)
    assert run(name, "Who won the World Cup in 1998?", passage)[0]["answer"] is None


def test_embedding():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model, tokenizer = peer("AutoModel", name)
    mean = model(**tokenizer(SENTENCE, return_tensors="pt")).last_hidden_state[0].mean(0)
    assert np.allclose(run(name, SENTENCE)[0]["vector"], mean / mean.norm(), atol=1e-6)


@pytest.mark.parametrize(
    ("name", "size", "stored"),
    [
        (BERT, 110_106_428, 110_106_428),
        (GPT2, 124_439_808, 137_022_720),
        (T5, 60_506_624, 60_506_880),
        (SMOLLM2, 134_515_008, 134_515_008),
    ],
)
def test_every_stored_value_is_accounted_for(name, size, stored):
    inventory = hub.inventory(folder_of(name))
    assert count(inventory.config) == size
    assert size + sum(tensor.size for tensor in inventory.spare) == stored


def test_bert_base_has_its_published_sizes_and_splits_words_into_pieces():
    config, published = hub.inventory(folder_of(BERT)).config, preset("bert-base")
    assert vars(config) == vars(published) | {"task": "pretraining"}
    first, *pieces, last = tokens(BERT, SENTENCE)
    assert (first, len(SENTENCE.split()), len(pieces), last) == ("[CLS]", 24, 29, "[SEP]")
    assert tokens(BERT, "red", "key") == ["[CLS]", "red", "[SEP]", "key", "[SEP]"]


def test_real_tokenizers_add_other_markers_than_the_examples():
    assert tokens(GPT2, "red key .") == ["red", "Ġkey", "Ġ."]
    assert tokens(T5, "red key") == ["▁red", "▁key", "</s>"]


@pytest.mark.parametrize("name", [BERT, ROBERTA, GPT2, T5, FLAN, SMOLLM2])
def test_awkward_text_gets_the_ids_of_transformers(name):
    theirs = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(name)
    texts = "  Café  naïve 東京 ☃ it's 12345\n\nok ", "Привет! <mask> [MASK] </s> x"
    assert CheckpointTokenizer(files_of(name)).encode(*texts).ids == theirs(*texts).input_ids


def test_sentinels_are_reserved_entries_and_tasks_are_prefixes():
    reserved = special_tokens(files_of(T5))
    assert [reserved[f"<extra_id_{n}>"] for n in range(100)] == list(range(32099, 31999, -1))
    known = read_json(folder_of(T5) / "config.json")["task_specific_params"].values()
    assert {"summarize: ", "translate English to German: "} <= {task["prefix"] for task in known}


@pytest.mark.parametrize(
    ("name", "files"),
    [(BERT, ["vocab.txt"]), *((name, ["vocab.json", "merges.txt"]) for name in (GPT2, ROBERTA))],
)
def test_older_tokenizer_files_give_the_same_ids(name, files, tmp_path):
    for file in files:
        shutil.copy(files_of(name).find(file), tmp_path)
    older, newer = hub.Checkpoint(tmp_path), files_of(name)
    texts = "The Café's key is <mask> or [MASK], 東京!", "Is it?"
    assert CheckpointTokenizer(older).encode(*texts) == CheckpointTokenizer(newer).encode(*texts)
    assert special_tokens(older) == special_tokens(newer)
