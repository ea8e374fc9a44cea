"""What the models are for: text in, an answer out. Each task is a few lines over the reference."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from redkey.adapters.vocabulary import load_tokenizer
from redkey_impl import checkpoints
from redkey_impl.arrays import Array
from redkey_impl.checkpoints.files import read_json
from redkey_impl.models.decoding import Choose, greedy
from redkey_impl.ops import Ops
from redkey_impl.sampling import sample
from redkey_spec.configs.config import Config
from redkey_spec.errors import UsageError, suggest
from redkey_spec.subjects.sampler import Sampler

Answer = list[dict[str, Any]]

CANDIDATES = 5  # shown for each mask
LONGEST_ANSWER = 30  # tokens
LONGEST_SOURCE = 8192  # tokens, for a model that has no table of positions to end it


@dataclass(frozen=True)
class Query:
    """One text, or a pair of them, before one model."""

    folder: Path
    model: Any
    tokenizer: Any
    text: str
    second: str | None
    encoding: Any
    count: int  # the most tokens to write
    choose: Choose  # each of them

    @property
    def ids(self) -> Array:
        return np.array([self.encoding.ids])

    def hidden(self) -> Array:
        """[1, T, D]"""
        if len(self.model.config.stacks) == 2:
            return self.model.encode(self.ids)
        segments = np.array([self.encoding.type_ids]) if self.model.config.segments > 1 else None
        return self.model.hidden(self.ids, segments=segments)

    def masks(self) -> list[int]:
        mask_ids = [self.tokenizer.token_to_id(word) for word in ("[MASK]", "<mask>")]
        return [slot for slot, token in enumerate(self.encoding.ids) if token in mask_ids]


def fill(query: Query) -> Answer:
    if not query.masks():
        word = "<mask>" if query.tokenizer.token_to_id("[MASK]") is None else "[MASK]"
        raise UsageError(f"The text has no {word} to fill. Add one, or choose another --task.")
    chances = _softmax(query.model.logits(query.hidden()[0, query.masks()]))  # [masks, V]
    return [
        {"mask": number, "token": query.tokenizer.decode([token], False).strip(), "p": row[token]}
        for number, row in enumerate(chances, 1)
        for token in np.argsort(-row)[:CANDIDATES]
    ]


def next_sentence(query: Query) -> Answer:
    return _ranked(("follows", "random"), _softmax(query.model.next_sentence(query.hidden())[0]))


def classify(query: Query) -> Answer:
    logits, labels = query.model.classify(query.hidden())[0], query.model.config.labels
    problem = read_json(query.folder / "config.json").get("problem_type")
    if len(labels) == 1 or problem == "regression":
        return [{"label": label, "score": x} for label, x in zip(labels, logits, strict=True)]
    independent = problem == "multi_label_classification"
    return _ranked(labels, (1 + np.tanh(logits / 2)) / 2 if independent else _softmax(logits))


def tag(query: Query) -> Answer:
    """A word takes the label of its first piece, and an I- word goes on with the one before."""
    chances = _softmax(query.model.linear("task", query.hidden())[0])  # [T, labels]
    spans: list[tuple[str, int, int, list[float]]] = []
    for word in dict.fromkeys(word for word in query.encoding.word_ids if word is not None):
        row = chances[query.encoding.word_ids.index(word)]
        label = query.model.config.labels[row.argmax()]
        kind = label.removeprefix("B-").removeprefix("I-")
        start, end = query.encoding.word_to_chars(word)
        scores = [row.max()]
        if label.startswith("I-") and spans and spans[-1][0] == kind:
            _, start, _, earlier = spans.pop()
            scores += earlier
        spans.append((kind, start, end, scores))
    return [
        {"text": query.text[start:end].strip(), "label": kind, "p": np.mean(scores)}
        for kind, start, end, scores in spans
        if kind != "O"
    ]


def answer(query: Query) -> Answer:
    """The likeliest span of the passage. Pointing at the first token means that there is none."""
    passage = np.array([part == 1 for part in query.encoding.sequence_ids])
    slots = np.arange(len(passage))
    logits = query.model.linear("task", query.hidden())[0].T  # [start or end, T]
    starts, ends = _softmax(np.where(passage | (slots == 0), logits, -np.inf))
    length = slots - slots[:, None]
    allowed = np.outer(passage, passage) & (length >= 0) & (length < LONGEST_ANSWER)
    allowed[0, 0] = True
    chances = np.outer(starts, ends) * allowed
    first, last = np.unravel_index(chances.argmax(), chances.shape)
    span = slice(query.encoding.offsets[first][0], query.encoding.offsets[last][1])
    text = (query.second or "")[span].strip() if passage[first] else None
    return [{"answer": text, "p": chances[first, last]}]


def embed(query: Query) -> Answer:
    """The mean of the tokens' vectors, or what a sentence-transformers folder asks for."""
    hidden, path = query.hidden()[0], query.folder / "1_Pooling" / "config.json"
    pooled = {"mean": hidden.mean(0), "cls": hidden[0], "max": hidden.max(0)}
    settings = read_json(path) if path.exists() else {}
    modes = [
        str(value) if key == "pooling_mode" else re.sub("^pooling_mode_|_tokens?$", "", key)
        for key, value in settings.items()
        if key.startswith("pooling_mode") and value
    ] or ["mean"]
    modules = _sentence_modules(query.folder)
    unknown = [
        *modes[1:],
        *{*modes} - {*pooled},
        *modules - {"Transformer", "Pooling", "Normalize"},
    ]
    if unknown:
        raise UsageError(
            f"{query.folder} pools with {unknown[0]}, which the reference does not have."
        )
    vector = pooled[modes[0]]
    return [{"vector": vector / np.linalg.norm(vector) if "Normalize" in modules else vector}]


def _sentence_modules(folder: Path) -> set[str]:
    path = folder / "modules.json"
    try:
        modules = json.loads(path.read_bytes()) if path.exists() else []
        return {module["type"].rpartition(".")[2] for module in modules}
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise UsageError(f"{path} must list modules, each with its type. Save it again.") from None


def write(query: Query) -> Answer:
    """Up to the end token or the model's last position."""
    config, continuing = query.model.config, len(query.model.config.stacks) == 1
    prompt = query.encoding.ids if continuing else []
    room = config.max_length - max(len(prompt) - 1, 0)
    count = min(query.count, room) if config.layout.positions == "table" else query.count
    new = query.model.generate(query.ids, count, choose=query.choose)[0].tolist()
    endings = config.eos_id, *config.other_eos_ids
    new = list(takewhile(lambda token: token not in endings, new))
    new = [token for token in new if token != query.tokenizer.token_to_id("<s>")]
    return [{"text": query.tokenizer.decode(prompt + new, False)}]  # sentinels stay


class Task(NamedTuple):
    run: Callable[[Query], Answer]
    suits: Callable[[Config], bool]
    texts: tuple[int, ...] = (1,)  # how many it takes
    pair: str = "two texts"  # what it calls two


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


def require_known(task: str | None) -> None:
    if task is not None and task not in TASKS:
        raise UsageError(f"There is no task {task!r}. {suggest(task, TASKS)}")


def chooser(seed: int, **settings: Any) -> Choose:
    """Greedy, unless one of a sampler's settings is given."""
    given = {keyword: value for keyword, value in settings.items() if value is not None}
    if not given:
        return greedy
    choose = partial(sample, rng=np.random.default_rng(seed), **given)
    return Sampler(choose, **given).sample  # which refuses a setting that is out of range


def run(
    folder: Path,
    text: str,
    second: str | None = None,
    task: str | None = None,
    count: int = 32,
    choose: Choose = greedy,
) -> Answer:
    """Do `task`, or else the one that the checkpoint's head is for."""
    require_known(task)
    if any("\ud800" <= character <= "\udfff" for character in text + (second or "")):
        raise UsageError("The text is not valid Unicode. Pass it as UTF-8.")
    tokenizer, model = load_tokenizer(folder), checkpoints.load(folder)
    encoding = tokenizer.encode(text, second)
    query = Query(folder, model, tokenizer, text, second, encoding, count, choose)
    name = _choose(query, task)
    chosen = TASKS[name]
    if choose is not greedy and chosen.run is not write:
        raise UsageError(f"The task {name} writes no text, so leave out the sampling options.")
    if (1 if second is None else 2) not in chosen.texts:
        raise UsageError(f"The task {name} takes {chosen.pair if second is None else 'one text'}.")
    limit = model.config.max_length if model.config.layout.positions == "table" else LONGEST_SOURCE
    if not 0 < len(query.encoding.ids) <= limit:
        raise UsageError(f"The text has {len(query.encoding.ids):,} tokens. Give 1 to {limit:,}.")
    return [{key: _plain(value) for key, value in row.items()} for row in chosen.run(query)]


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def _choose(query: Query, asked: str | None) -> str:
    suited = [name for name, task in TASKS.items() if task.suits(query.model.config)]
    if asked is None:
        a_pair = query.second is not None and not query.masks() and "next-sentence" in suited
        return "next-sentence" if a_pair else suited[0]
    if asked not in suited:
        raise UsageError(f"This checkpoint has no head for {asked}. It can: {', '.join(suited)}.")
    return asked


def _softmax(logits: Array) -> Array:
    return Ops().softmax("task", logits)


def _ranked(labels: tuple[str, ...], chances: Array) -> Answer:
    return [{"label": labels[index], "p": chances[index]} for index in np.argsort(-chances)]
