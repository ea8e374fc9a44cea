"""Probes for the documents' figures: they put the examples' words through the reference."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace

import numpy as np

from redkey_properties.engine.findings import Finding, failed, passed
from redkey_properties.engine.registry import probe
from redkey_properties.engine.statistics import judge, pooled
from redkey_properties.engine.trial import Trial
from redkey_properties.subjects.reference import Reference
from redkey_spec.claims import figures
from redkey_spec.claims.figures import Figure, Words
from redkey_spec.facts import UNSCORED
from redkey_spec.inputs import Floats, Ids, Mask
from redkey_spec.relations import Share

Context = Trial[Reference]

_ROUNDING = 1e-5  # of the largest output: well above float32's, and far below a token's influence
_SAMPLE = 1024, 1024  # rows and tokens; they put each share within about half a point
_SHARE_ERROR = 0.01  # a share that is off by one point must show
_LARGE_VOCABULARY = 2**24  # so that a random token is as good as never the mask, or the original

_MASK_ID = 0  # in that vocabulary
_COUNTED = "Counted from the shapes of the reference's weights at full size, with none allocated."
_MEASURED = "Measured by changing each token in turn, in a tiny reference model."


@dataclass
class _Vocabulary:
    """Gives each word an id when it first meets it."""

    known: list[str] = field(default_factory=lambda: ["[PAD]"])

    def id(self, word: str) -> int:
        if word not in self.known:
            self.known.append(word)
        return self.known.index(word)

    def ids(self, words: Iterable[str]) -> Ids:
        return np.array([self.id(word) for word in words])

    def words(self, *arrays: Ids) -> list[Words]:
        names = {UNSCORED: "_", **dict(enumerate(self.known))}
        return [[names.get(i, str(i)) for i in np.ravel(ids).tolist()] for ids in arrays]


def _judged(figure: Figure, how: str) -> Finding:
    if figure.holds:
        return passed(how, *figure.evidence)
    return failed("The reference does not give this figure.", *figure.evidence, notes=[how])


@probe(figures.bert_base, Reference)
def bert_base(trial: Context) -> Finding:
    return _judged(figures.bert_base(trial.call("shapes", "bert-base")), _COUNTED)


@probe(figures.presets, Reference)
def presets(trial: Context) -> Finding:
    return _judged(figures.presets(partial(trial.call, "shapes")), _COUNTED)


def _influence(trial: Context, model: str, *texts: Words, changed: int = -1) -> Mask:
    """[outputs, tokens]: which outputs move when a token of `texts[changed]` is replaced."""
    vocabulary = _Vocabulary()

    def outputs(replaced: int | None = None) -> Floats:
        rows = [vocabulary.ids(words) for words in texts]
        if replaced is not None:
            rows[changed][replaced] = vocabulary.id("blue")
        return np.asarray(trial.call(model, *(row[None] for row in rows))[0])  # [T,D]

    before = outputs()
    moves = [abs(outputs(token) - before).max(axis=-1) for token in range(len(texts[changed]))]
    return np.asarray(np.stack(moves, axis=1) > _ROUNDING * abs(before).max())


@probe(figures.bert_grid, Reference)
def bert_grid(trial: Context) -> Finding:
    return _judged(figures.bert_grid(partial(_influence, trial, "bert")), _MEASURED)


@probe(figures.gpt_grid, Reference)
def gpt_grid(trial: Context) -> Finding:
    return _judged(figures.gpt_grid(partial(_influence, trial, "gpt")), _MEASURED)


@probe(figures.t5_grids, Reference)
def t5_grids(trial: Context) -> Finding:
    encoder, decoder = (partial(_influence, trial, model) for model in ("t5_encoder", "t5"))
    return _judged(figures.t5_grids(encoder, decoder, partial(decoder, changed=0)), _MEASURED)


@probe(figures.bert_targets, Reference)
def bert_targets(trial: Context) -> Finding:
    def mask(words: Words, place: int) -> list[Words]:
        vocabulary = _Vocabulary()
        ids, selected = vocabulary.ids(words), np.arange(len(words)) == place
        facts = {"vocab_size": len(vocabulary.known), "mask_id": vocabulary.id("[MASK]")}
        hidden = trial.call("hide", ids, selected, trial.rng, **facts, split=(1, 0, 0))
        return vocabulary.words(*hidden)

    how = "Made by the reference's masking, told which word to select and to mask it."
    return _judged(figures.bert_targets(mask), how)


@probe(figures.gpt_targets, Reference)
def gpt_targets(trial: Context) -> Finding:
    def shift(words: Words) -> list[Words]:
        vocabulary = _Vocabulary()
        rows, pad_id = [vocabulary.ids(words)], vocabulary.id("[PAD]")
        return vocabulary.words(*trial.call("next_token_batch", rows, pad_id=pad_id))

    return _judged(figures.gpt_targets(shift), "Made by the reference's next-token batches.")


@probe(figures.t5_targets, Reference)
def t5_targets(trial: Context) -> Finding:
    def remove(words: Words, span: range) -> list[Words]:
        vocabulary = _Vocabulary()
        ids, removed = vocabulary.ids(words), np.isin(range(len(words)), span)
        pad_id, start_id, eos_id, *sentinels = map(
            vocabulary.id, ("[PAD]", "BOS", "EOS", "<S0>", "<S1>")
        )
        source, targets = trial.call("span_layout", ids, removed, sentinels, eos_id)
        inputs = trial.call("decoder_input", targets, start_id=start_id, pad_id=pad_id)
        return vocabulary.words(source, inputs, targets)

    how = "Made by the reference's span corruption, told which span to remove."
    return _judged(figures.t5_targets(remove), how)


@probe(figures.sentence, Reference)
def sentence(trial: Context) -> Finding:
    def mask(words: Words, seed: int) -> list[Words]:
        vocabulary, rng = _Vocabulary(sorted({*words})), np.random.default_rng(seed)
        ids = vocabulary.ids(words)
        (count,) = trial.call("selected_count", np.array([len(words)]))
        selected = np.isin(range(len(words)), rng.choice(len(words), count, replace=False))
        # The example draws its one random word alone, and `hide` asks for one for every place.
        draws = SimpleNamespace(
            random=rng.random, integers=lambda high, size: np.full(size, rng.integers(high))
        )
        facts = {"vocab_size": len(vocabulary.known), "mask_id": vocabulary.id("[MASK]")}
        return vocabulary.words(*trial.call("hide", ids, selected, draws, **facts))

    how = (
        "The reference decided how many words to select, and what each draw makes of its word. "
        "The places and the random word were drawn as the example draws them, not by the "
        "reference, which takes its draws in another order."
    )
    return _judged(figures.sentence(mask), how)


def _masked_sample(trial: Context) -> tuple[Ids, Ids]:
    """Inputs and labels."""
    ids = trial.rng.integers(1, _LARGE_VOCABULARY, _SAMPLE)
    facts = {"vocab_size": _LARGE_VOCABULARY, "mask_id": _MASK_ID}
    inputs, labels = trial.call("mask_tokens", ids, ids != _MASK_ID, trial.rng, **facts)
    return inputs, labels


def _shares(shares: list[Share]) -> Finding:
    return judge([pooled(share) for share in shares], needed=_SHARE_ERROR)


@probe(figures.mask_rate, Reference)
def mask_rate(trial: Context) -> Finding:
    return _shares(figures.mask_rate(_masked_sample(trial)[1]))


@probe(figures.mask_split, Reference)
def mask_split(trial: Context) -> Finding:
    return _shares(figures.mask_split(*_masked_sample(trial), mask_id=_MASK_ID))
