"""transformers' own masking, as a subject."""

from typing import Any

import numpy as np

from redkey_properties.frameworks import import_optional, to_numpy
from redkey_properties.subjects.data import Masker
from redkey_spec.errors import UsageError


def collator_subject(
    tokenizer: Any, *, arrays: str = "torch", name: str = "", **options: Any
) -> Masker:
    """`DataCollatorForLanguageModeling(tokenizer, **options)`, on "torch" or "numpy" arrays."""
    if tokenizer.mask_token_id is None:
        raise UsageError("This tokenizer has no mask token, so its collator can't mask.")
    collator = import_optional("transformers", "hf").DataCollatorForLanguageModeling(
        tokenizer, return_tensors="pt" if arrays == "torch" else "np", **options
    )
    mask_tokens = collator.torch_mask_tokens if arrays == "torch" else collator.numpy_mask_tokens

    def mask(ids: Any) -> Any:
        return mask_tokens(ids)

    def mask_words(ids: Any, words: Any) -> Any:
        # It finds words by their characters: give each token one, and each word a space before it.
        starts = np.arange(ids.shape[1]) + to_numpy(words)
        return mask_tokens(ids, offset_mapping=np.stack([starts, starts + 1], axis=-1))

    masked, random = collator.mask_replace_prob, collator.random_replace_prob
    return Masker(
        mask_words if collator.whole_word_mask else mask,
        name=name or type(collator).__name__,
        arrays=arrays,
        vocab_size=len(tokenizer),
        mask_id=tokenizer.mask_token_id,
        cls_id=tokenizer.cls_token_id,
        sep_id=tokenizer.sep_token_id,
        pad_id=tokenizer.pad_token_id,
        special_ids=tokenizer.all_special_ids,
        rate=collator.mlm_probability,
        split=(masked, random, max(1 - masked - random, 0)),
    )
