"""Real trainers of transformers and TRL: one line each, sound and sabotaged."""

import copy
import random

import numpy as np
import pytest

import redkey

pytestmark = pytest.mark.peer

WORDS = [f"w{n}" for n in range(60)]
LLAMA = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
LLAMA |= {"num_attention_heads": 2, "max_position_embeddings": 64, "initializer_range": 0.2}
STEPS = "gradients", "step"


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    return torch


@pytest.fixture
def build(torch, tmp_path):
    """A tiny trainer of any kind. A subclass's methods come as a dict."""
    hf, trl, datasets = map(pytest.importorskip, ("transformers", "trl", "datasets"))
    rng = random.Random(0)

    def text(least=3, most=12):
        return " ".join(rng.choices(WORDS, k=rng.randint(least, most)))

    def tokenizer(**special):
        words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
        return hf.BertTokenizer({word: n for n, word in enumerate(words)}, **special)

    def rows(make, count=24):
        return datasets.Dataset.from_list([make() for _ in range(count)])

    def parts(kind):
        if kind in ("sft", "dpo", "reward"):
            plain = pytest.importorskip("tokenizers")
            words = {word: n for n, word in enumerate(["<pad>", "<end>", "<unk>", *WORDS])}
            raw = plain.Tokenizer(plain.models.WordLevel(words, unk_token="<unk>"))
            raw.pre_tokenizer = plain.pre_tokenizers.WhitespaceSplit()
            words = hf.PreTrainedTokenizerFast(
                tokenizer_object=raw, pad_token="<pad>", eos_token="<end>"
            )
            ids = {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
            model = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=64, **LLAMA, **ids))
            replies = ("completion",) if kind == "sft" else ("chosen", "rejected")
            data = rows(lambda: {"prompt": text()} | {key: f" {text()}" for key in replies})
            given = {"model": model, "processing_class": words, "train_dataset": data}
            if kind == "sft":
                return trl.SFTTrainer, trl.SFTConfig, given
            if kind == "reward":
                model.config.num_labels = 1
                given["model"] = hf.LlamaForSequenceClassification(model.config)
                return trl.RewardTrainer, trl.RewardConfig, given
            return trl.DPOTrainer, trl.DPOConfig, given | {"ref_model": copy.deepcopy(model)}
        words = tokenizer()
        config = hf.BertConfig(vocab_size=65, **LLAMA)
        if kind == "bert":
            model, collator = hf.BertForMaskedLM(config), hf.DataCollatorForLanguageModeling(words)
            data = rows(lambda: words(text(20, 40)), 200)
        elif kind == "classifier":
            model, collator = hf.BertForSequenceClassification(config), None
            data = rows(lambda: {**words(text()), "label": rng.randrange(2)})
        else:
            sizes = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2}
            config = hf.T5Config(vocab_size=65, decoder_start_token_id=0, eos_token_id=3, **sizes)
            model, words = hf.T5ForConditionalGeneration(config), tokenizer(eos_token="[SEP]")
            collator = hf.DataCollatorForSeq2Seq(words, model)
            data = rows(lambda: {key: words.encode(text())[1:] for key in ("input_ids", "labels")})
        given = {"model": model, "processing_class": words, "train_dataset": data}
        return hf.Trainer, hf.TrainingArguments, given | {"data_collator": collator}

    def build(kind, methods=(), lora=False, **settings):
        trainer, config, given = parts(kind)
        usual = {"use_cpu": True, "bf16": False, "activation_checkpointing": False}
        args = config(str(tmp_path / "out"), per_device_train_batch_size=4, **usual | settings)
        if lora:
            given["peft_config"] = pytest.importorskip("peft").LoraConfig(r=2, lora_dropout=0.1)
        own = {name: wrap(getattr(trainer, name)) for name, wrap in dict(methods).items()}
        return type(trainer.__name__, (trainer,), own)(args=args, **given)

    return build


def broken(report):
    return {r.claim: r.causes for r in report.results if r.verdict.broken}


ACCUMULATING = {"gradient_accumulation_steps": 2}
SOUND = {
    "sft": ("sft", ACCUMULATING),
    "packed": ("sft", {"packing": True, "max_length": 48, **ACCUMULATING}),
    "lora": ("sft", {"lora": True, "activation_checkpointing": True, "bf16": True}),
    "dpo": ("dpo", ACCUMULATING),
    "bert": ("bert", {}),
    "t5": ("t5", {"label_smoothing_factor": 0.1}),
    "classifier": ("classifier", {"max_grad_norm": 0}),
}


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_trainer_passes_in_one_line(build, name):
    kind, settings = SOUND[name]
    report = redkey.check(build(kind, **settings), profile="quick")
    assert report.ok, str(report)
    steps = [r for r in report.results if r.subject.endswith("steps")]
    assert sum(r.verdict.held for r in steps) >= 6
    assert not [r for r in steps if r.verdict == "inconclusive"]


def loss_times(factor):
    return {"compute_loss": lambda real: lambda *a, **k: factor * real(*a, **k)}


def on_inputs(change):
    def wrap(real):
        return lambda self, model, inputs, **k: real(self, model, change(dict(inputs)), **k)

    return {"compute_loss": wrap}


def after(method, then):
    def wrap(real):
        def call(self, *given, **named):
            returned = real(self, *given, **named)
            then(self)
            return returned

        return call

    return {method: wrap}


def detach_the_norm(trainer):
    norm = trainer.model.get_decoder().layers[0].post_attention_layernorm
    norm.forward = lambda x: norm.weight * x * (x.pow(2).mean(-1, True) + 1e-6).rsqrt().detach()


def never_clear(trainer):
    trainer.model.zero_grad = lambda: None


def forget_a_group(trainer):
    trainer.optimizer.param_groups[1]["params"].clear()


def decay_the_frozen(trainer):
    trainer.model.get_input_embeddings().weight.data.mul_(0.999)


def ignoring_the_count(real):
    return lambda self, model, inputs, **_: real(self, model, inputs)


def shifted(inputs):
    return inputs | {"labels": inputs["labels"].roll(-1, 1)}


def swapped(inputs):
    return {key: item.roll(len(item) // 2, 0) for key, item in inputs.items()}


def mismatched(inputs):
    half = len(inputs["input_ids"]) // 2
    order = [*range(half), *np.roll(range(half, 2 * half), 1)]
    return {key: item[order] for key, item in inputs.items()}


def unmasked(inputs):
    return {key: item for key, item in inputs.items() if key != "attention_mask"}


def counted_through(inputs):
    return inputs | {"position_ids": (inputs["position_ids"] >= 0).cumsum(1) - 1}


def reading_its_labels(inputs):
    return inputs | {"decoder_input_ids": inputs["labels"].clamp(min=0)}


def nothing(real):
    return lambda *_: None


SABOTAGED = {
    "half a backward": ("lora", after("__init__", detach_the_norm), "gradients.derivative", ()),
    "shifted twice": ("packed", on_inputs(shifted), "step.loss", ("step.shift_too_many",)),
    "negated": ("bert", loss_times(-1), "step.loss", ("step.constant_factor",)),
    "unmasked": ("classifier", on_inputs(unmasked), "step.loss", ("step.mask_dropped",)),
    "one document": (
        "packed",
        on_inputs(counted_through),
        "step.loss",
        ("step.positions_dropped",),
    ),
    "reads its labels": (
        *("seq2seq", on_inputs(reading_its_labels)),
        *("step.loss", ("step.decoder_reads_labels",)),
    ),
    "not divided": (
        *("sft", {"compute_loss": ignoring_the_count}),
        *("gradients.accumulated", ("gradients.not_divided",)),
    ),
    "stale": ("bert", after("__init__", never_clear), "step.gradient", ("step.stale",)),
    "not held": ("t5", after("create_optimizer", forget_a_group), "step.moves", ("step.not_held",)),
    "frozen": ("lora", after("_clip_grad_norm", decay_the_frozen), "step.moves", ()),
    "swapped rewards": ("reward", on_inputs(swapped), "step.descends", ()),
    "swapped": ("dpo", on_inputs(swapped), "step.descends", ()),
    "mismatched rewards": ("reward", on_inputs(mismatched), "step.descends", ()),
    "mismatched": ("dpo", on_inputs(mismatched), "step.descends", ()),
    "not loaded": ("lora", {"_load_from_checkpoint": nothing}, "step.reloads", ()),
    "new optimiser": ("sft", {"_load_optimizer_and_scheduler": nothing}, "step.resumes", ()),
}


@pytest.mark.parametrize("name", SABOTAGED)
def test_a_sabotaged_trainer_fails(build, name):
    sound, methods, claim, causes = SABOTAGED[name]
    kind, settings = SOUND.get(sound, (sound, {}))
    report = redkey.check(build(kind, methods, **settings), claims=claim, profile="quick")
    assert broken(report) == {claim: causes}, str(report)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [("reward", {"center_rewards_coefficient": 0.1}), ("dpo", {"loss_type": ["sigmoid", "sft"]})],
)
def test_further_terms_do_not_look_like_mismatched_pairs(build, kind, settings):
    report = redkey.check(build(kind, **settings), claims="step.descends", profile="quick")
    assert report.ok, str(report)
    assert "its own partner" in report.results[-1].message


def test_bert_accumulates_rightly_only_once_it_is_known_to_ignore_the_count(build):
    """Its `forward` takes any keyword, so transformers does not divide by the steps."""
    trainer, claim = build("bert", **ACCUMULATING), "gradients.accumulated"
    assert broken(redkey.check(trainer, claims=claim)) == {claim: ("gradients.not_divided",)}
    trainer.model_accepts_loss_kwargs = False
    assert [r.variant for r in redkey.check(trainer, claims=claim).results] == ["mean_of_means"]


def state_of(trainer, torch):
    weights = list(trainer.model.parameters())
    moments = [each for state in trainer.optimizer.state.values() for each in state.values()]
    return (
        [each.tolist() for each in (*weights, *moments, torch.get_rng_state())],
        [(w.data_ptr(), w.requires_grad, w.grad) for w in weights],
        [(part.training, sorted(vars(part))) for part in trainer.model.modules()],
        (random.getstate(), np.random.get_state()[1].tolist()),
        (trainer.args.to_dict(), sorted(vars(trainer)), copy.deepcopy(trainer.state)),
        (trainer.lr_scheduler.state_dict(), trainer.optimizer.param_groups[0]["lr"]),
    )


@pytest.mark.parametrize("interrupted", [False, True])
def test_a_trainer_is_left_as_it_was(build, torch, tmp_path, interrupted):
    calls = []

    def disturb(trainer):
        if calls:
            decay_the_frozen(trainer)
            calls.append(None)
        if interrupted and len(calls) == 4:
            raise KeyboardInterrupt

    settings = {"max_steps": 2, "save_strategy": "no", "activation_checkpointing": True}
    trainer = build("sft", after("_clip_grad_norm", disturb), lora=True, **settings)
    trainer.train()
    calls.append(None)
    before, files = state_of(trainer, torch), list(tmp_path.rglob("*"))
    if interrupted:
        with pytest.raises(KeyboardInterrupt):
            redkey.check(trainer, claims="step.moves", profile="quick")
    else:
        assert "step.moves" in broken(redkey.check(trainer, claims="step.moves", profile="quick"))
    assert (state_of(trainer, torch), list(tmp_path.rglob("*"))) == (before, files)


def test_only_a_trainer_is_taken(torch):
    pytest.importorskip("transformers")
    with pytest.raises(redkey.UsageError, match="takes a transformers or TRL trainer"):
        redkey.from_trainer(torch.nn.Linear(2, 2))


def test_frozen_weights_get_no_copy_in_float64(build, torch):
    trainer, types = build("sft", lora=True), set()
    table = trainer.model.get_input_embeddings()
    table.register_forward_pre_hook(lambda table, _: types.add(table.weight.dtype))
    assert redkey.check(trainer, claims="gradients.derivative", profile="quick").ok
    assert types == {torch.float32}


def test_a_small_added_term_is_not_taken_for_a_factor(build):
    """A router's loss is nearly constant, as is the cross-entropy of flat logits."""
    added = {"compute_loss": lambda real: lambda *a, **k: real(*a, **k) + 2e-5}
    report = redkey.check(build("bert", added), claims="step.loss", profile="quick")
    assert [r.variant for r in report.results] == ["own_loss"]


def test_a_dropped_mask_that_hardly_shows_does_not_pass(build):
    trainer = build("classifier", on_inputs(unmasked))
    trainer.model.classifier.weight.data *= 1e-3
    trainer.model.bert.encoder.layer[0].attention.self.value.weight.data *= 1e-3
    report = redkey.check(trainer, claims="step.loss", profile="quick")
    assert [r.verdict for r in report.results] == ["inconclusive"]
    assert "attention mask" in report.results[0].message
