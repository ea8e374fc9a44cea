"""Other people's collators, losses and loaders."""

from functools import partial

import numpy as np
import pytest

import redkey
from redkey_properties.adapters.hf.collator import collator_subject
from redkey_properties.benchmarks.objectives import bert_tokenizer
from redkey_properties.reference import objectives as toy

pytestmark = pytest.mark.peer


@pytest.fixture
def torch():
    pytest.importorskip("transformers")
    return pytest.importorskip("torch")


def verdicts(subject):
    return {found.claim: found.verdict for found in redkey.check(subject).results}


@pytest.mark.usefixtures("torch")
@pytest.mark.parametrize("arrays", ["torch", "numpy"])
@pytest.mark.parametrize(
    ("options", "skipped"),
    [
        ({}, "mlm.whole_words"),
        (
            {"whole_word_mask": True, "mask_replace_prob": 1, "random_replace_prob": 0},
            "mlm.random_tokens",
        ),
    ],
)
def test_the_collator_of_transformers_passes(arrays, options, skipped):
    found = verdicts(collator_subject(bert_tokenizer(), arrays=arrays, **options))
    assert found.pop(skipped) == "skipped"
    assert set(found.values()) == {"pass"}


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_the_cross_entropy_of_torch(torch, dtype, smoothing):
    def loss(logits, labels):
        logits = logits.to(getattr(torch, dtype)).flatten(0, 1)
        criterion = torch.nn.CrossEntropyLoss(label_smoothing=smoothing)
        return criterion(logits, labels.flatten()).item()

    assert redkey.check(redkey.Loss(loss, shifts=False, arrays="torch")).ok == (not smoothing)


@pytest.mark.usefixtures("torch")
def test_the_causal_loss_of_transformers_adds_up():
    from transformers.loss.loss_utils import ForCausalLMLoss

    loss = partial(ForCausalLMLoss, vocab_size=50)
    found = verdicts(redkey.Loss(loss, shifts=True, vocab_size=50, arrays="torch"))
    assert set(found.values()) == {"pass"}


def test_num_items_in_batch_is_a_tensor_as_in_the_trainer(torch):
    def loss(logits, labels, num_items_in_batch):
        summed = torch.nn.functional.cross_entropy(logits.mT, labels, reduction="sum")
        return summed / num_items_in_batch.to(summed.device)

    assert set(verdicts(redkey.Loss(loss, shifts=False, arrays="torch")).values()) == {"pass"}


@pytest.mark.usefixtures("torch")
def test_the_causal_collator_of_transformers_drops_eos():
    from transformers import DataCollatorForLanguageModeling

    tokenizer = bert_tokenizer()
    collator = DataCollatorForLanguageModeling(tokenizer, mlm=False)
    ids = {"eos_id": tokenizer.pad_token_id, "pad_id": tokenizer.pad_token_id}
    found = verdicts(toy.batcher(collator, shifts=False, arrays="torch", **ids))
    assert [claim for claim in found if found[claim] == "fail"] == ["clm.eos"]


@pytest.mark.parametrize(("own_seeds", "verdict"), [(True, "pass"), (False, "fail")])
def test_workers_that_share_a_generator_are_caught(torch, own_seeds, verdict):
    texts = np.random.default_rng(0).integers(10, toy.VOCAB_SIZE, (512, 64))
    shared = np.random.default_rng(1)

    def collate(rows):
        ids, rng = np.stack(rows), toy.generator() if own_seeds else shared
        facts = {"vocab_size": toy.VOCAB_SIZE, "mask_id": toy.MASK}
        return [*map(torch.from_numpy, toy.masking.mask_tokens(ids, ids > 0, rng, **facts))]

    loader = torch.utils.data.DataLoader(
        texts, 16, collate_fn=collate, num_workers=2, multiprocessing_context="fork"
    )
    assert verdicts(redkey.Batches(loader))["mlm.independent"] == verdict


@pytest.mark.slow
def test_a_loss_in_jax():
    jax = pytest.importorskip("jax")

    @jax.jit
    def loss(logits, labels):
        chosen = jax.nn.one_hot(labels, logits.shape[-1])
        return -(chosen * jax.nn.log_softmax(logits)).sum() / chosen.sum()

    assert redkey.check(redkey.Loss(loss, shifts=False, arrays="jax")).ok
