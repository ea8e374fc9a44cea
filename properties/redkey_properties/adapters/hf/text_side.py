"""What a transformers checkpoint does with text: its tokenizer, and how it answers a row."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

from redkey_properties.adapters.answering import Answering
from redkey_properties.adapters.hf.weights import fetch
from redkey_properties.adapters.sentence_folder import stated_activation
from redkey_properties.adapters.tokenizer_json import from_tokenizer_json
from redkey_properties.subjects.models import Model
from redkey_properties.subjects.text import Tokenizer
from redkey_spec.errors import UsageError

_NO_LIMIT = 10**9  # transformers states a far larger one where there is none


def tokenizer_subject(tokenizer: Any, limit: int | None = None, **keywords: Any) -> Tokenizer:
    """`limit` is that of its model, in tokens."""

    def encode(text: str, pair: str | None = None, **cut: Any) -> Any:
        return tokenizer(text, pair, verbose=False, **cut)

    def chat(messages: Any, add_generation_prompt: bool = True) -> Any:
        return tokenizer.apply_chat_template(messages, add_generation_prompt=add_generation_prompt)

    whole = Tokenizer(
        encode,
        tokenizer.decode,
        chat=chat if tokenizer.chat_template else None,
        special_words=[*tokenizer.get_added_vocab(), *tokenizer.all_special_tokens],
        vocab_size=len(tokenizer),
        **keywords,
    )
    readings = {}
    if (limit := min(limit or _NO_LIMIT, tokenizer.model_max_length)) < _NO_LIMIT:
        readings["cut"] = replace(whole, encode=partial(encode, truncation=True, max_length=limit))
    if whole.chat:
        readings["unopened"] = replace(whole, chat=partial(chat, add_generation_prompt=False))
    with suppress(UsageError):
        if tokenizer.name_or_path and (file := fetch(tokenizer.name_or_path, "tokenizer.json")):
            readings["file"] = from_tokenizer_json(Path(file))
    return replace(whole, readings=readings)


def text_steps(tokenizer: Any, limit: int) -> dict[str, Any]:
    """A `Pipeline`'s `encode` and `chat`."""

    def encode(text: str, pair: str | None, marked: bool) -> tuple[list[int], list[int]]:
        texts = [[each] for each in (text, pair) if each is not None]  # as a batch, as is usual
        encoded = tokenizer(*texts, add_special_tokens=marked, truncation=True, max_length=limit)
        ids = encoded["input_ids"][0]
        return ids, encoded.get("token_type_ids", [[0] * len(ids)])[0]

    def chat(turns: Sequence[str]) -> Any:
        said = zip(cycle(("user", "assistant")), turns)
        messages = [{"role": role, "content": words} for role, words in said]
        return tokenizer.apply_chat_template(messages, tokenize=False)

    return {"encode": encode, "chat": chat if tokenizer.chat_template else None}


def with_text_side(
    body: Model, model: Any, tokenizer: Any, answering: Answering | None = None
) -> Model:
    """With its companions. A classifier answers by its head, unless `answering` is given."""
    if not answering and body.task_head and type(model).__name__.endswith("SequenceClassification"):
        answering = Answering.by_its_head(body, stated_activation(model.config.to_dict()))
    limit = (answering and answering.steps.max_length) or body.max_length
    companions: dict[Any, Any] = {}
    if hasattr(tokenizer, "get_added_vocab"):
        companions[Tokenizer] = partial(tokenizer_subject, tokenizer, limit)
        limit = min(limit, tokenizer.model_max_length)
    if answering:
        companions |= answering.companions(lambda: tokenizer and text_steps(tokenizer, limit))
    return replace(body, companions=companions)
