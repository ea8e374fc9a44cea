"""The NumPy reference on a real checkpoint."""

from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from numpy.typing import DTypeLike

from redkey_impl import checkpoints
from redkey_impl.models import AnyModel, Bert, Gpt, TextToText
from redkey_properties.adapters.answering import Answering
from redkey_properties.adapters.checkpoint_tokenizer import CheckpointTokenizer
from redkey_properties.adapters.hub import Checkpoint, NotCached, locate
from redkey_properties.adapters.sentence_folder import embeds, read_embedding, stated_activation
from redkey_properties.adapters.vocabulary import special_tokens
from redkey_properties.reference.models import as_subject
from redkey_properties.subjects.base import Function
from redkey_properties.subjects.models import Model, Writer
from redkey_properties.subjects.text import Tokenizer
from redkey_spec.errors import UsageError


def reference(checkpoint: str | Path, dtype: DTypeLike = "float32") -> Model:
    """The NumPy reference as a subject, with the weights of a folder or of a model on the hub."""
    files = locate(checkpoint)
    model = checkpoints.load(files.folder, dtype)
    specials: dict[str, int] = {}
    with suppress(NotCached):  # they only keep some ids out of the inputs, and change no output
        reserved = special_tokens(files).items()
        specials = {token: index for token, index in reserved if index < model.config.vocab_size}
    mask_id = specials.get("[MASK]", specials.get("<mask>"))
    subject = as_subject(model, str(checkpoint), mask_id=mask_id, special_ids=[*specials.values()])
    return _with_text_side(subject, model, files)


def _with_text_side(body: Model, model: AnyModel, files: Checkpoint) -> Model:
    """The tokenizer is read only if it is asked for, since that takes another library."""
    answering = None
    if model.config.task == "classify" and body.task_head:
        answering = Answering.by_its_head(body, stated_activation(files.settings("config.json")))
    with suppress(UsageError):  # then it has only hidden states
        if not isinstance(model, TextToText) and embeds(files):
            hidden = replace(body, forward=_hidden_states(model))
            answering = Answering(hidden, "forward", read_embedding(files, body.max_length))
    limit = (answering and answering.steps.max_length) or body.max_length

    @cache
    def tokenizer(cut_at: int | None) -> CheckpointTokenizer | None:
        has_one = any(map(files.find, ("tokenizer.json", "vocab.txt", "merges.txt")))
        return CheckpointTokenizer(files, cut_at) if has_one else None

    def as_a_subject() -> Tokenizer | None:
        if not (whole := tokenizer(None)) or not (cut := tokenizer(limit)):
            return None
        decode = whole.decode if isinstance(body, Writer) else None
        return Tokenizer(whole.encode, decode, readings={"cut": Tokenizer(cut.encode)})

    companions: dict[Any, Any] = {Tokenizer: as_a_subject}
    if answering:
        companions |= answering.companions(
            lambda: {"encode": cut.encode} if (cut := tokenizer(limit)) else None
        )
    return replace(body, companions=companions)


def _hidden_states(model: Bert | Gpt) -> Function:
    if model.config.segments > 1:
        return lambda ids, keep=None, segments=None: model.hidden(ids, keep, segments=segments)
    return lambda ids, keep=None: model.hidden(ids, keep)
