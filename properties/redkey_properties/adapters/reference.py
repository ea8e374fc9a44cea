"""The NumPy reference on a real checkpoint."""

from contextlib import suppress
from pathlib import Path

from numpy.typing import DTypeLike

from redkey_impl import checkpoints
from redkey_properties.adapters.hub import NotCached, locate
from redkey_properties.adapters.vocabulary import special_tokens
from redkey_properties.reference.models import as_subject
from redkey_properties.subjects.models import Model


def reference(checkpoint: str | Path, dtype: DTypeLike = "float32") -> Model:
    """The NumPy reference as a subject, with the weights of a folder or of a model on the hub."""
    files = locate(checkpoint)
    model = checkpoints.load(files.folder, dtype)
    specials: dict[str, int] = {}
    with suppress(NotCached):  # they only keep some ids out of the inputs, and change no output
        reserved = special_tokens(files).items()
        specials = {token: index for token, index in reserved if index < model.config.vocab_size}
    mask_id = specials.get("[MASK]", specials.get("<mask>"))
    return as_subject(model, str(checkpoint), mask_id=mask_id, special_ids=[*specials.values()])
