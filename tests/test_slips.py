"""A slip in the adapter is called that, with a line that mends it. A fault is never called one."""

import warnings
from dataclasses import replace

import numpy as np
import pytest

import redkey
from redkey_reports import wording

TABLE = np.random.default_rng(0).normal(size=(20, 20))
MASKING = {"vocab_size": 20, "mask_id": 1, "pad_id": 0, "max_length": 16}


def toy(ids):
    weights = 1 + np.arange(ids.shape[1])[:, None]
    return np.tanh((TABLE[ids] * weights).cumsum(axis=1) / weights**2)


def decoder(forward=toy, **keywords):
    return redkey.Decoder(forward, vocab_size=20, max_length=12, **keywords)


def batcher(collate):
    return redkey.NextTokenBatcher(
        collate, vocab_size=20, eos_id=1, pad_id=0, shifts=False, max_length=16
    )


def nano(ids, targets=None):
    return (toy(ids)[:, -1:], None) if targets is None else (toy(ids), 0.0)


def one_row(ids, keep=None):
    (_,) = ids.shape
    return toy(ids[None])[0]


def with_prompt(ids, count):
    for _ in range(count):
        ids = np.hstack([ids, toy(ids)[:, -1:].argmax(axis=-1)])
    return ids


def pad_lists(rows):
    width = max(map(len, rows))
    inputs = [row + [0] * (width - len(row)) for row in rows]
    return inputs, [row + [-100] * (width - len(row)) for row in rows]


def mask_list(row):
    return [1, *row[1:]], row[:1] + [-100] * (len(row) - 1)


def mask_array(row):
    (_,) = row.shape
    return mask_list(row.tolist())


def check(subject, claim):
    report = redkey.check(subject, claims=claim, profile="quick")
    return report, next(result for result in report.results if result.claim == claim)


def assert_mended(subject, claim, habit, module=None):
    """Pastes the printed line into the subject, as a user would."""
    report, result = check(subject, claim)
    assert result.is_slip, result
    assert habit in result.message
    assert wording.closing_line(report).startswith("NOT OK: an adapter needs mending.")
    assert "broken" not in wording.headline(report)
    line = result.evidence[0].text
    assert line in str(report)
    names = {name: getattr(subject, name) for name in subject.extras}
    names |= {"model": module or names.get("forward"), "np": np, "redkey": redkey}
    mended = replace(subject, **eval(f"dict({line})", names))
    assert check(mended, claim)[1].verdict == "pass"
    assert all(mended.extras[name].keys() >= set(named) for name, named in subject.extras.items())


@pytest.mark.parametrize(
    ("forward", "habit"),
    [
        (lambda ids: (toy(ids), None), "in a tuple"),
        (lambda ids, positions, keep=None: (0.0, toy(ids)), "in a tuple"),
        (lambda ids: {"scores": toy(ids)}, "in a dict"),
        (nano, "only when it is given `targets`"),
        (lambda ids: toy(ids).swapaxes(0, 1), "time before the batch"),
        (lambda ids: (toy(ids).swapaxes(1, 2),), "tuple and puts time last"),
        (one_row, "no batch axis"),
    ],
)
def test_a_slip_in_forward(forward, habit):
    assert_mended(decoder(forward), "output.shape", habit)


@pytest.mark.parametrize("model", [toy, one_row])
def test_of_several_outputs_only_the_logits_are_picked_for_the_user(model):
    _, result = check(decoder(lambda ids: (model(ids)[..., :8], model(ids))), "output.shape")
    (line,) = result.evidence[0].text.splitlines()
    assert ")[1]" in line

    _, result = check(decoder(lambda ids: {"a": model(ids), "b": model(ids)}), "output.shape")
    assert result.is_slip
    assert "Pick the model's final output" in result.message
    assert len(result.evidence[0].text.splitlines()) == 2


def mean_of_the_real(ids, pad):
    real = (ids != pad)[..., None]
    return TABLE[ids] + (TABLE[ids] * real).cumsum(axis=1) / real.cumsum(axis=1)


@pytest.mark.parametrize("pad", [0, 1, 19])
def test_an_undeclared_pad(pad):
    subject = decoder(lambda ids: mean_of_the_real(ids, pad))
    assert_mended(subject, "output.finite", f"takes the id {pad} for padding")


def test_a_broken_embedding_is_no_pad():
    subject = decoder(lambda ids: np.where(ids[..., None] == 1, np.nan, toy(ids)))
    _, result = check(subject, "output.finite")
    assert (result.verdict, result.is_slip) == ("fail", False)


def test_trying_mends_warns_of_nothing():
    def collate(rows):
        if isinstance(rows[0], list):
            warnings.warn("a list", stacklevel=1)
        return pad_lists(rows)

    with warnings.catch_warnings(record=True, action="always") as caught:
        assert check(batcher(collate), "clm.output")[1].is_slip
    assert not caught


@pytest.mark.parametrize("generate", [with_prompt, lambda ids, n: with_prompt(ids, n).tolist()])
def test_generate_returns_its_prompt(generate):
    assert_mended(decoder(generate=generate), "generation.greedy", "returns the prompt")


def test_a_models_loss_comes_in_a_tuple():
    def loss(ids, labels):
        logits, scored = toy(ids), labels != -100
        logs = logits - np.log(np.exp(logits).sum(axis=-1, keepdims=True))
        return logits, -logs[scored, labels[scored]].mean()

    assert_mended(decoder(loss=loss, shifts=False), "loss.own_logits", "the loss in a tuple")


def test_generate_returns_its_start_token():
    subject = redkey.EncoderDecoder(
        lambda source, target: toy(target) + 0.01 * toy(source)[:, -1:],
        generate=lambda source, count: written(source, count),
        vocab_size=20,
        max_length=12,
        start_id=0,
    )

    def written(source, count):
        ids = source[:, :1] * 0
        for _ in range(count):
            ids = np.hstack([ids, subject.forward(source, ids)[:, -1:].argmax(axis=-1)])
        return ids

    assert_mended(subject, "generation.greedy", "returns the start token")


@pytest.mark.parametrize(
    ("subject", "claim", "habit"),
    [
        (batcher(pad_lists), "clm.output", "as a list"),
        (batcher(lambda rows: pad_lists([r["input_ids"] for r in rows])), "clm.output", "a dict"),
        (redkey.Masker(mask_list, **MASKING), "mlm.output", "one row"),
        (redkey.Masker(mask_array, **MASKING), "mlm.output", "one row, as a NumPy array"),
    ],
)
def test_a_slip_in_a_data_subject(subject, claim, habit):
    assert_mended(subject, claim, habit)


def fails_on_one_length(rows):
    assert isinstance(rows[0], list) or len(rows[0]) != 7
    return pad_lists([list(row) for row in rows])


@pytest.mark.parametrize(
    ("subject", "claim"),
    [
        (decoder(lambda ids: toy(ids)[:, -1:]), "output.shape"),
        (decoder(lambda ids: toy(ids[:1]) if ids.ndim == 2 else one_row(ids)), "output.shape"),
        (decoder(lambda ids: toy(ids).squeeze()), "output.shape"),
        (decoder(lambda ids: (toy(ids[:, :8]), None)), "output.shape"),
        (decoder(lambda ids: (toy(ids), None) if ids.shape[1] > 8 else toy(ids)), "output.shape"),
        (decoder(generate=lambda ids, n: with_prompt(ids, n + 1)), "generation.greedy"),
        (decoder(generate=lambda ids, n: with_prompt(ids, n)[:, -n - 1 :]), "generation.greedy"),
        (decoder(generate=lambda ids, n: ids), "generation.greedy"),
        (batcher(fails_on_one_length), "clm.output"),
    ],
)
def test_what_is_not_shown_to_be_a_slip_is_a_broken_claim(subject, claim):
    report, result = check(subject, claim)
    assert result.alarming
    assert report.objection == "a claim is broken"


def test_a_slip_excuses_no_other_failure():
    leaky = decoder(lambda ids: toy(ids) + toy(ids)[:, -1:], name="leaky")
    subjects = [decoder(nano, name="nano"), leaky]
    report = redkey.check(subjects, claims="causal.no_future", profile="quick")
    assert report.objection == "a claim is broken"


@pytest.mark.slow
def test_the_command_ends_with_1_and_its_saved_run_says_the_same(project, shell):
    folder = project("bad = decoder(lambda ids: (toy(ids), None))")
    done = shell("redkey", "check", "model.py:bad", "--json", "run.json")
    assert done.returncode == 1
    assert "forward=lambda ids: model(ids)[0]\n" in done.stdout
    assert "NOT OK: an adapter needs mending." in done.stdout
    assert "NOT OK: an adapter needs mending." in str(redkey.Report.load(folder / "run.json"))


@pytest.mark.peer
def test_slips_with_torch():
    torch = pytest.importorskip("torch")

    class Nano(torch.nn.Embedding):
        def forward(self, idx, targets=None):
            logits = super().forward(idx)
            return (logits[:, [-1]], None) if targets is None else (logits, logits.sum())

    model = Nano(20, 20).eval()
    assert_mended(decoder(torch.nn.Embedding(20, 4).eval()), "output.shape", "takes torch tensors")
    assert_mended(decoder(model), "output.shape", "torch tensors and scores every position")
    wrapped = decoder(lambda ids: model(ids)[0], arrays="torch")
    assert_mended(wrapped, "output.shape", "`targets`", module=model)

    def loss(logits, labels):
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())

    assert_mended(redkey.Loss(loss, shifts=False), "loss.output", "takes torch tensors")
