"""The tasks of `redkey run`. Each is a few lines over the reference."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from redkey.inference.generation import Wishes, read_generation, with_own_ids
from redkey.inference.writing import Continuation
from redkey_impl.arrays import Array
from redkey_impl.ops import Ops
from redkey_properties.adapters.checkpoint_tokenizer import CheckpointTokenizer, Piece
from redkey_properties.adapters.hub import Checkpoint
from redkey_properties.adapters.sentence_folder import read_embedding
from redkey_properties.adapters.vocabulary import valid_ids
from redkey_properties.subjects.text import Encoding
from redkey_spec.configs.config import Config
from redkey_spec.errors import UsageError

Answer = list[dict[str, Any]]

CANDIDATES = 5  # shown for each mask
LONGEST_ANSWER = 30  # tokens
LONGEST_SOURCE = 8192  # tokens, for a model that has no table of positions to end it


@dataclass(frozen=True)
class Query:
    """One text, or a pair of them, before one model."""

    checkpoint: Checkpoint
    model: Any
    text: str
    second: str | None
    wishes: Wishes
    cut_at: int | None = None  # tokens; without it, a text that is too long is refused
    lowercase: bool = False

    @cached_property
    def tokenizer(self) -> CheckpointTokenizer:
        return CheckpointTokenizer(self.checkpoint, self.cut_at, self.lowercase)

    @property
    def longest(self) -> int:
        config: Config = self.model.config
        return config.max_length if config.layout.positions == "table" else LONGEST_SOURCE

    @cached_property
    def encoding(self) -> Encoding:
        encoding, size = self.tokenizer.encode(self.text, self.second), self.model.config.vocab_size
        if not 0 < len(encoding.ids) <= self.longest:
            raise UsageError(
                f"The text has {len(encoding.ids):,} tokens. Give 1 to {self.longest:,}."
            )
        if (largest := max(encoding.ids)) >= size:
            raise UsageError(
                f"The tokenizer gives {self.tokenizer.decode([largest])!r} the id {largest:,}, but "
                f"the model has only {size:,} tokens. Resize its embeddings, and save it again."
            )
        return encoding

    @property
    def ids(self) -> Array:
        return np.array([self.encoding.ids])

    def hidden(self) -> Array:
        """[1, T, D]"""
        if len(self.model.config.stacks) == 2:
            return self.model.encode(self.ids)
        segments = np.array([self.encoding.segments]) if self.model.config.segments > 1 else None
        return self.model.hidden(self.ids, segments=segments)

    def masks(self) -> list[int]:
        mask_id = self.tokenizer.id_of(self.tokenizer.mask)
        return [slot for slot, token in enumerate(self.encoding.ids) if token == mask_id]

    def last_text(self) -> dict[int, Piece]:
        """The pieces of the second text, or else of the only one, by their slots."""
        ids = self.encoding.ids
        pieces = self.tokenizer.pieces(self.text if self.second is None else self.second)
        own = [piece.token for piece in pieces]
        first = max(slot for slot in range(len(ids)) if ids[slot : slot + len(own)] == own)
        return dict(enumerate(pieces, first))


def fill(query: Query) -> Answer:
    if not query.masks():
        word = query.tokenizer.mask
        raise UsageError(f"The text has no {word} to fill. Add one, or choose another --task.")
    chances = _softmax(query.model.logits(query.hidden()[0, query.masks()]))  # [masks, V]
    return [
        {"mask": number, "token": query.tokenizer.decode([int(token)]).strip(), "p": row[token]}
        for number, row in enumerate(chances, 1)
        for token in np.argsort(-row)[:CANDIDATES]
    ]


def next_sentence(query: Query) -> Answer:
    return _ranked(("follows", "random"), _softmax(query.model.next_sentence(query.hidden())[0]))


def classify(query: Query) -> Answer:
    config, hidden = query.model.config, query.hidden()
    if "decoder" in config.stacks:  # a text may end in an EOS that serves as the pad too
        hidden = hidden[:, : np.flatnonzero(query.ids[0] != config.pad_id).max(initial=0) + 1]
    logits, labels = query.model.classify(hidden)[0], config.labels
    problem = query.checkpoint.settings("config.json").get("problem_type")
    if len(labels) == 1 or problem == "regression":
        return [{"label": label, "score": x} for label, x in zip(labels, logits, strict=True)]
    independent = problem == "multi_label_classification"
    return _ranked(labels, (1 + np.tanh(logits / 2)) / 2 if independent else _softmax(logits))


def tag(query: Query) -> Answer:
    """A word takes the label of its first piece, and an I- word goes on with the one before."""
    chances = _softmax(query.model.linear("task", query.hidden())[0])  # [T, labels]
    words: list[tuple[Array, int, int]] = []  # the first piece's chances, a start and an end
    for slot, piece in query.last_text().items():
        # The bytes of one character go together, and a lone space with the word that it opens.
        word = query.text[words[-1][1] : words[-1][2]] if words else ""
        opened = word.isspace() and not query.text[piece.start :][:1].isspace()
        within = bool(words) and piece.start < words[-1][2]
        if opened or within or (words and query.tokenizer.continues_word(piece, query.text)):
            words[-1] = (*words[-1][:2], piece.end)
        else:
            words.append((chances[slot], piece.start, piece.end))
    spans: list[tuple[str, int, int, list[float]]] = []
    for row, start, end in words:
        label = query.model.config.labels[row.argmax()]
        kind = label.removeprefix("B-").removeprefix("I-")
        scores = [row.max()]
        if label.startswith("I-") and spans and spans[-1][0] == kind:
            _, start, _, earlier = spans.pop()
            scores += earlier
        spans.append((kind, start, end, scores))
    return [
        {"text": query.text[start:end].strip(), "label": kind, "p": np.mean(scores)}
        for kind, start, end, scores in spans
        if kind != "O" and query.text[start:end].strip()
    ]


def answer(query: Query) -> Answer:
    """The likeliest span of the passage. Pointing at the first token means that there is none."""
    pieces, slots = query.last_text(), np.arange(len(query.encoding.ids))
    passage = np.isin(slots, list(pieces))
    logits = query.model.linear("task", query.hidden())[0].T  # [start or end, T]
    starts, ends = _softmax(np.where(passage | (slots == 0), logits, -np.inf))
    length = slots - slots[:, None]
    allowed = np.outer(passage, passage) & (length >= 0) & (length < LONGEST_ANSWER)
    allowed[0, 0] = True
    chances = np.outer(starts, ends) * allowed
    first, last = map(int, np.unravel_index(chances.argmax(), chances.shape))
    text = None
    if first in pieces:
        text = (query.second or "")[pieces[first].start : pieces[last].end].strip()
    return [{"answer": text, "p": chances[first, last]}]


def embed(query: Query) -> Answer:
    config = query.model.config
    steps = read_embedding(query.checkpoint, config.max_length)
    prepared = replace(
        query, text=steps.prompt + query.text, cut_at=steps.max_length, lowercase=steps.lowercase
    )
    return [{"vector": steps.answer(prepared.hidden()[0])}]


def write(query: Query) -> Answer:
    """Up to an end token or the model's last position."""
    model, config = query.model, with_own_ids(query.checkpoint, query.model.config)
    continuing = len(config.stacks) == 1
    prompt = query.encoding.ids if continuing else [config.start_id or 0]
    endings = valid_ids([config.eos_id, *config.other_eos_ids], config.vocab_size)
    how = read_generation(query.checkpoint, config, len(prompt), query.wishes)
    cache = None if continuing else model.read(query.ids, None)
    new = Continuation(model, how, prompt, endings).write(cache, query.wishes.seed)[len(prompt) :]
    new = [token for token in new if token not in (*endings, query.tokenizer.id_of("<s>"))]
    return [{"text": query.tokenizer.decode(prompt + new if continuing else new)}]


class Task(NamedTuple):
    run: Callable[[Query], Answer]
    suits: Callable[[Config], bool]
    texts: tuple[int, ...] = (1,)  # how many it takes
    pair: str = "two texts"  # what its two texts are, for a refusal


def _writes(*stacks: str) -> Callable[[Config], bool]:
    return lambda config: config.has_lm_head and tuple(config.stacks) == stacks


# In the order in which they are chosen.
TASKS = {
    "fill": Task(fill, _writes("encoder"), (1, 2)),
    "next-sentence": Task(next_sentence, lambda c: c.task in ("pretraining", "nsp"), (2,)),
    "classify": Task(classify, lambda config: config.task == "classify", (1, 2)),
    "tag": Task(tag, lambda config: config.task == "tag"),
    "answer": Task(answer, lambda c: c.task == "answer", (2,), "a question and then a passage"),
    "continue": Task(write, _writes("decoder")),
    "text-to-text": Task(write, _writes("encoder", "decoder")),
    "embed": Task(embed, lambda config: True),
}


def _softmax(logits: Array) -> Array:
    return Ops().softmax("task", logits)


def _ranked(labels: tuple[str, ...], chances: Array) -> Answer:
    return [{"label": labels[index], "p": chances[index]} for index in np.argsort(-chances)]
