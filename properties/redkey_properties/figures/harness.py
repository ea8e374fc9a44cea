"""Putting the worked examples' words through the reference."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np

from redkey_properties.engine.cases import Caller, Cases
from redkey_properties.engine.findings import Finding, passed
from redkey_properties.engine.noise import FLOAT32, Gap
from redkey_properties.engine.trial import Trial
from redkey_properties.subjects.reference import Reference
from redkey_spec.claims.figures import Shapes, Words
from redkey_spec.facts import UNSCORED
from redkey_spec.inputs import Floats, Ids, Mask

_SAMPLE = 1024, 1024  # rows and tokens; they put each share within about half a point
_LARGE_VOCABULARY = 2**24  # so that a random token is as good as never the mask, or the original
MASK_ID = 0  # in that vocabulary


@dataclass
class _Lexicon:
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

    def for_masking(self) -> dict[str, int]:
        """A random token is one of the words so far."""
        return {"vocab_size": len(self.known), "mask_id": self.id("[MASK]")}


class WordCaller(Caller[Reference]):
    def shapes(self, preset: str) -> Shapes:
        shapes: Shapes = self.trial.call("shapes", preset)
        return shapes

    def influence(self, model: str, changed: int = -1) -> Callable[..., Mask]:
        """From texts to [outputs, tokens]: which move with each token of `texts[changed]`."""
        lexicon = _Lexicon()

        def outputs(texts: Sequence[Words], replaced: int | None = None) -> Floats:
            rows = [lexicon.ids(words) for words in texts]
            if replaced is not None:
                rows[changed][replaced] = lexicon.id("blue")
            return np.asarray(self.trial.call(model, *(row[None] for row in rows))[0])  # [T,D]

        def moves(*texts: Words) -> Mask:
            before, tokens = outputs(texts), range(len(texts[changed]))
            gaps = np.stack([Gap()(before, outputs(texts, token)) for token in tokens], axis=1)
            return np.asarray(gaps > FLOAT32.floor)

        return moves

    def mask_one(self, words: Words, place: int) -> list[Words]:
        lexicon = _Lexicon()
        ids, selected = lexicon.ids(words), np.arange(len(words)) == place
        facts = {**lexicon.for_masking(), "split": (1, 0, 0)}
        return lexicon.words(*self.trial.call("hide", ids, selected, self.trial.rng, **facts))

    def mask_some(self, words: Words, seed: int) -> list[Words]:
        lexicon, rng = _Lexicon(sorted({*words})), np.random.default_rng(seed)
        ids = lexicon.ids(words)
        (count,) = self.trial.call("selected_count", np.array([len(words)]))
        selected = np.isin(range(len(words)), rng.choice(len(words), count, replace=False))
        # The example draws its one random word alone, and `hide` asks for one for every place.
        draws = SimpleNamespace(
            random=rng.random, integers=lambda high, size: np.full(size, rng.integers(high))
        )
        return lexicon.words(
            *self.trial.call("hide", ids, selected, draws, **lexicon.for_masking())
        )

    def mask_many(self) -> tuple[Ids, Ids]:
        """Inputs and labels."""
        ids = self.trial.rng.integers(1, _LARGE_VOCABULARY, _SAMPLE)
        facts = {"vocab_size": _LARGE_VOCABULARY, "mask_id": MASK_ID}
        inputs, labels = self.trial.call(
            "mask_tokens", ids, ids != MASK_ID, self.trial.rng, **facts
        )
        return inputs, labels

    def shift(self, words: Words) -> list[Words]:
        lexicon = _Lexicon()
        rows, pad_id = [lexicon.ids(words)], lexicon.id("[PAD]")
        return lexicon.words(*self.trial.call("next_token_batch", rows, pad_id=pad_id))

    def remove(self, words: Words, span: range) -> list[Words]:
        lexicon = _Lexicon()
        ids, removed = lexicon.ids(words), np.isin(range(len(words)), span)
        pad_id, start_id, eos_id, *sentinels = lexicon.ids(
            ["[PAD]", "BOS", "EOS", "<S0>", "<S1>"]
        ).tolist()
        source, targets = self.trial.call("span_layout", ids, removed, sentinels, eos_id)
        inputs = self.trial.call("decoder_input", targets, start_id=start_id, pad_id=pad_id)
        return lexicon.words(source, inputs, targets)


class WorkedExample(Cases[None]):
    """The one case of a figure is in its rule."""

    def __init__(self, how: str, trial: Trial[Reference]) -> None:
        """`how` says how the figure is taken."""
        self.trial, self.caller, self.how = trial, WordCaller(trial), how

    def planned(self, examples: Sequence[None]) -> list[None]:
        return [None]

    def summary(self, tried: Sequence[None], drawn: int) -> Finding:
        return passed(self.how)

    def last_word(self, finding: Finding, fails: Callable[[None], object]) -> Finding:
        return finding.plus(note=self.how) if finding.verdict.broken else finding


def worked_example(how: str = "") -> Callable[[Trial[Reference]], WorkedExample]:
    """For `given`."""
    return lambda trial: WorkedExample(how, trial)
