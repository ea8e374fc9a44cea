"""The loaders of TRL and the collators of transformers, as they are and sabotaged."""

import copy
import re
from pathlib import Path

import numpy as np
import pytest

import redkey
from redkey_properties.batches.indexed import indexed

pytestmark = pytest.mark.peer

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "the a red blue door opens slowly and we walk 12 miles, then rest. Why? héllo 你好"
# SmolLM2's own template does not mark the replies, which `assistant_only_loss` needs.
MARKED = (
    "{% for turn in messages %}{{ '<|im_start|>' + turn.role + '\\n' }}"
    "{% if turn.role == 'assistant' %}"
    "{% generation %}{{ turn.content + '<|im_end|>' }}{% endgeneration %}"
    "{% else %}{{ turn.content + '<|im_end|>' }}{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def sentences(count, seed=0):
    rng = np.random.default_rng(seed)
    return [" ".join(rng.choice(TEXT.split(), rng.integers(2, 20))) for _ in range(count)]


def conversations(count=120):
    said = iter(sentences(4 * count))
    roles = "user", "assistant", "user", "assistant"
    return [
        [{"role": role, "content": next(said)} for role in roles[: 2 + 2 * (number % 2)]]
        for number in range(count)
    ]


DATA = {
    "text": lambda: [{"text": text} for text in sentences(120)],
    "chats": lambda: [{"messages": turns} for turns in conversations()],
    "completions": lambda: [{"prompt": t[:-1], "completion": t[-1:]} for t in conversations()],
}
# By name: the data, TRL's options, and the convention of its chats.
LOADERS = {
    "plain text": ("text", {}, "skipped"),
    "plain": ("chats", {}, "everything"),
    "packed": ("chats", {"packing": True}, "everything"),
    "wrapped": ("chats", {"packing": True, "packing_strategy": "wrapped"}, "everything"),
    "split": (
        "chats",
        {"packing": True, "packing_strategy": "bfd_split", "max_length": 96},
        "everything",
    ),
    "padding-free": ("chats", {"padding_free": True, "max_length": None}, "everything"),
    "completion-only": ("completions", {}, "last_reply"),
    "assistant-only": ("chats", {"assistant_only_loss": True}, "pass"),
    "assistant-only, packed": (
        "chats",
        {"assistant_only_loss": True, "packing": True, "pad_to_multiple_of": 64},
        "pass",
    ),
}


@pytest.fixture(scope="module")
def transformers():
    pytest.importorskip("torch")
    return pytest.importorskip("transformers")


@pytest.fixture(scope="module")
def tokenizer(transformers):
    try:
        return transformers.AutoTokenizer.from_pretrained(SMOL)
    except OSError as error:
        pytest.skip(f"{SMOL} can't be downloaded: {error}")


@pytest.fixture(scope="module")
def loader(transformers, tokenizer, tmp_path_factory):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=1, **sizes)
    own_template = tokenizer.chat_template

    def build(name):
        data, options, _ = LOADERS[name]
        tokenizer.chat_template = MARKED if "assistant_only_loss" in options else own_template
        plain = {"use_cpu": True, "bf16": False, "report_to": [], "max_length": 256}
        return trl.SFTTrainer(
            transformers.LlamaForCausalLM(config),
            trl.SFTConfig(str(tmp_path_factory.mktemp("trl")), **plain | options),
            train_dataset=datasets.Dataset.from_list(DATA[data]()),
            processing_class=tokenizer,
        ).get_train_dataloader()

    return build


def results(batches, **facts):
    return {each.claim: each for each in redkey.check(redkey.Batches(batches, **facts)).results}


def failures(batches, **facts):
    return [claim for claim, each in results(batches, **facts).items() if each.verdict.broken]


def relabelled(batches, labels):
    return [{**batch, "labels": labels(batch)} for batch in batches]


@pytest.mark.parametrize("name", LOADERS)
def test_the_loaders_of_trl_pass_until_they_are_sabotaged(loader, tokenizer, name):
    real = loader(name)
    assert redkey.check(redkey.Batches(real)).ok
    found = results(real, tokenizer=tokenizer)
    assert [
        r.message for r in found.values() if not r.verdict.held and r.verdict != "skipped"
    ] == []
    assert (found["chat.replies"].variant or found["chat.replies"].verdict) == LOADERS[name][2]

    batches, eos = list(real), tokenizer.eos_token_id
    no_eos = relabelled(batches, lambda b: b["labels"].masked_fill(b["labels"] == eos, -100))
    assert failures(no_eos, tokenizer=tokenizer) == ["clm.eos"]
    shifted = relabelled(batches, lambda b: b["labels"].roll(-1, 1))
    assert failures(shifted, tokenizer=tokenizer, shifts=False) == ["clm.shift"]
    assert "stream.advances" in failures(batches[:1] * 20, tokenizer=tokenizer)
    if "position_ids" in batches[0] and name != "wrapped":
        crossing = relabelled(
            batches, lambda b: b["labels"].where(b["position_ids"] > 0, b["input_ids"])
        )
        assert set(failures(crossing, tokenizer=tokenizer)) & {"packed.labels", "clm.padding"}
    if "only" in name:
        labels = batches[3]["labels"]
        labels[0, (labels[0] >= 0).int().argmax()] = -100  # one reply loses its first token
        assert failures(batches, tokenizer=tokenizer) == ["chat.replies"]


def test_a_tokenizer_is_found_by_name_and_a_row_is_shown(loader):
    report = redkey.check(redkey.Batches(loader("assistant-only"), tokenizer=SMOL))
    assert report.ok
    assert "assistant\\n⟦" in str(report)


def chat_rows(tokenizer, template, scored="assistant"):
    """With the tokenizer that has this template. Only each last turn of one role is scored."""
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.chat_template, rows = template, []
    for turns in conversations(40):
        text = tokenizer.apply_chat_template(turns[:2], tokenize=False)
        start = text.rindex(turns[scored == "assistant"]["content"])
        end = text.index("<|im_end|>", start) + len("<|im_end|>")
        encoded = tokenizer(text, return_offsets_mapping=True)
        mask = [start <= first < end for first, _ in encoded["offset_mapping"]]
        rows.append({"input_ids": encoded["input_ids"], "assistant_masks": mask})
    return rows, tokenizer


def test_two_newlines_may_be_one_token_only_at_the_end_of_a_prompt(tokenizer):
    template = MARKED.replace("role + '\\n'", "role + '\\n\\n'").replace("ant\\n", "ant\\n\\n")
    assert template.count("\\n\\n") == 2
    rows, tokenizer = chat_rows(tokenizer, template)
    assert results(rows, tokenizer=tokenizer)["chat.replies"].verdict == "pass"


def test_chats_whose_replies_are_not_found_are_not_ok(tokenizer):
    rows, _ = chat_rows(tokenizer, MARKED.replace("+ turn.role +", "+ 'human' +"), scored="user")
    assert failures(rows, tokenizer=tokenizer) == ["chat.replies"]
    unreadable = MARKED.replace(
        "{% generation %}{{ turn.content + '<|im_end|>' }}", "{% generation %}{{ turn.content }}"
    )
    rows, other = chat_rows(tokenizer, MARKED, scored="user")
    other.chat_template = unreadable
    assert "Declare `reply=`" in results(rows, tokenizer=other)["chat.replies"].message
    assert failures(rows, tokenizer=other) == ["chat.replies"]


CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "f", "arguments": {"x": 1}}}
TOOL_USE = [
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "name": "f", "tool_call_id": CALL["id"], "content": "It is 2."},
]


def masked_by_trl(tokenizer, name):
    """Rows with reasoning and with tools too. The template's marks become special tokens."""
    folder = Path(pytest.importorskip("trl").__file__).parent / "chat_templates"
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.chat_template = template = (folder / f"{name}_training.jinja").read_text()
    tokenizer.add_special_tokens({"eos_token": "<eos>", "bos_token": "<bos>"})
    marks = set(re.findall(r"<\|\w+\|>|</?think>|\[/?[A-Z_]+\]", template))
    tokenizer.add_tokens(sorted(marks), special_tokens=True)
    rows = []
    for number, turns in enumerate(conversations(30)):
        if number % 3 == 0:
            turns[-1] |= {"reasoning_content": "Let me see.", "thinking": "Let me see."}
        if number % 5 == 0:
            turns[1:1] = TOOL_USE
        row = tokenizer.apply_chat_template(turns, return_assistant_tokens_mask=True)
        rows.append({key: row[key] for key in ("input_ids", "assistant_masks")})
    return rows, tokenizer


@pytest.mark.parametrize(
    "name",
    ["qwen3_thinking_2507", "qwen3_5_think", "phi4_mini", "gptoss", "mistral_large_4", "glm4moe"],
)
def test_the_masks_of_trl_pass_until_a_reply_loses_a_token(tokenizer, name):
    rows, tokenizer = masked_by_trl(tokenizer, name)
    assert results(rows, tokenizer=tokenizer, scored="replies")["chat.replies"].verdict.held
    mask = rows[3]["assistant_masks"]  # with reasoning
    mask[np.flatnonzero(np.diff(mask) > 0)[-1] + 1] = 0
    assert failures(rows, tokenizer=tokenizer) == ["chat.replies"]


def test_a_declared_closing_is_joined_by_the_templates_others(tokenizer):
    rows, tokenizer = masked_by_trl(tokenizer, "gptoss")
    reply = [tokenizer.encode(text) for text in ("<|start|>assistant", "<|end|>")]
    assert results(rows, tokenizer=tokenizer, reply=reply)["chat.replies"].verdict == "pass"


def test_a_trainers_loader_is_sampled_to_its_end(loader):
    batches = indexed(loader("plain"))
    assert len(list(batches.take([range(2), range(len(batches) - 1, len(batches))]))) == 3


@pytest.fixture
def flattening(transformers):
    return transformers.DataCollatorWithFlattening(
        return_flash_attn_kwargs=True, return_seq_idx=True
    )


@pytest.mark.parametrize(
    ("sabotage", "claims"),
    [
        (lambda b: {}, []),
        (lambda b: {"labels": b["input_ids"]}, ["packed.labels"]),
        (lambda b: {"position_ids": b["position_ids"] * 2}, ["packed.positions"]),
        (lambda b: {"seq_idx": b["seq_idx"].roll(1, 1)}, ["packed.edges"]),
    ],
)
def test_the_flattening_collator(flattening, tokenizer, sabotage, claims):
    def collate(rows):
        batch = flattening([{"input_ids": list(row)} for row in rows])
        return batch | sabotage(batch)

    eos = tokenizer.eos_token_id
    rows = [[*ids, eos] for ids in tokenizer(sentences(160))["input_ids"]]
    batches = [collate(rows[first::20]) for first in range(20)]
    assert failures(batches, eos_id=eos) == claims
    batcher = redkey.NextTokenBatcher(
        collate, vocab_size=100, eos_id=eos, pad_id=0, shifts=False, max_length=64
    )
    assert [r.claim for r in redkey.check(batcher).results if r.verdict.broken] == claims


@pytest.mark.parametrize(
    ("options", "end", "claims"),
    [
        ({}, [1], []),
        ({"label_pad_token_id": 0}, [1], ["seq2seq.padding"]),
        ({}, [], ["seq2seq.eos"]),
    ],
)
def test_the_seq2seq_collator(transformers, options, end, claims):
    tokenizer = transformers.ByT5Tokenizer()
    sizes = {"d_model": 8, "d_ff": 8, "d_kv": 4, "num_layers": 1, "decoder_start_token_id": 0}
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=384, **sizes))
    collator = transformers.DataCollatorForSeq2Seq(tokenizer, model, **options)
    rows = [
        {**tokenizer(source), "labels": tokenizer(target)["input_ids"][:-1] + end}
        for source, target in zip(sentences(160), sentences(160, seed=1), strict=True)
    ]
    batches = [collator(rows[first::20]) for first in range(20)]
    assert failures(batches) == failures(batches, tokenizer=tokenizer) == claims
    if not claims:
        assert results(batches)["seq2seq.decoder_input"].verdict == "pass"


@pytest.fixture(scope="module")
def pair_loader(transformers, tokenizer, tmp_path_factory):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_labels": 1}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=1, **sizes)

    def build(chats=True, reward=False, **options):
        rows = [
            {"prompt": t[:-1], "chosen": t[-1:], "rejected": [t[-1] | {"content": other}]}
            if chats
            else {
                "prompt": t[0]["content"],
                "chosen": f" {t[1]['content']}",
                "rejected": f" {other}",
            }
            for t, other in zip(conversations(48), sentences(48, seed=1), strict=True)
        ]
        folder = str(tmp_path_factory.mktemp("trl"))
        options |= {"use_cpu": True, "bf16": False, "report_to": []}
        data = {"train_dataset": datasets.Dataset.from_list(rows), "processing_class": tokenizer}
        if reward:
            model = transformers.LlamaForSequenceClassification(config)
            trainer = trl.RewardTrainer(model, trl.RewardConfig(folder, **options), **data)
        else:
            models = [transformers.LlamaForCausalLM(config) for _ in range(2)]
            trainer = trl.DPOTrainer(*models, trl.DPOConfig(folder, **options), **data)
        return trainer.get_train_dataloader()

    return build


@pytest.mark.parametrize(
    ("options", "scored"),
    [
        ({}, "variant"),  # TRL scores the newline after the end of turn
        ({"max_length": 100, "per_device_train_batch_size": 1}, "variant"),
        ({"chats": False}, "pass"),
        ({"reward": True}, "skipped"),
    ],
)
def test_preference_loaders_pass(pair_loader, tokenizer, options, scored):
    found = results(pair_loader(**options), tokenizer=tokenizer)
    verdicts = [found[f"preference.{name}"].verdict for name in ("prompt", "differ", "scored")]
    assert verdicts == ["pass", "pass", scored]
    assert not any(each.verdict.broken for each in found.values())


def test_sabotaged_preference_loaders_fail(pair_loader, tokenizer):
    loader = pair_loader().base_dataloader
    collate = loader.collate_fn

    def after(change):
        return lambda rows: change(collate(rows))

    def moved(steps):
        return after(lambda b: b | {"completion_mask": b["completion_mask"].roll(steps, 1)})

    interleaved = np.arange(16).reshape(2, -1).T.ravel()
    sabotage = {
        "copied": lambda rows: collate([row | {"rejected_ids": row["chosen_ids"]} for row in rows]),
        "interleaved": after(lambda b: {name: column[interleaved] for name, column in b.items()}),
        "prompt_scored": after(lambda b: b | {"completion_mask": b["attention_mask"]}),
        "mask_early": moved(-1),
    }
    for cause, loader.collate_fn in sabotage.items():
        found = results(loader, tokenizer=tokenizer).values()
        assert [each.causes for each in found if each.verdict.broken] == [(f"preference.{cause}",)]
