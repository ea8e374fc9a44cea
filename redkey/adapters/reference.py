"""The NumPy reference on a real checkpoint."""

from pathlib import Path

from numpy.typing import DTypeLike

from redkey.adapters.hub import locate
from redkey.adapters.vocabulary import special_tokens
from redkey_impl import checkpoints
from redkey_properties.reference.models import as_subject
from redkey_spec.subjects.models import Model


def reference(checkpoint: str | Path, dtype: DTypeLike = "float32") -> Model:
    """The NumPy reference as a subject, with the weights of a folder or of a model on the hub."""
    folder = locate(checkpoint)
    model = checkpoints.load(folder, dtype)
    specials = {
        token: index
        for token, index in special_tokens(folder).items()
        if index < model.config.vocab_size
    }
    mask_id = specials.get("[MASK]", specials.get("<mask>"))
    return as_subject(model, str(checkpoint), mask_id=mask_id, special_ids=[*specials.values()])
