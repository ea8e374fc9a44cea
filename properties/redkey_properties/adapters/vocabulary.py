"""The reserved entries of a checkpoint's vocabulary. This needs no tokenizer library."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from redkey_properties.adapters.hub import Checkpoint
from redkey_spec.errors import UsageError

_WORDPIECE_SPECIALS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")
_BYTE_SPECIALS = ("<s>", "<pad>", "</s>", "<unk>", "<mask>")


def special_tokens(checkpoint: Checkpoint) -> dict[str, int]:
    try:
        if definition := checkpoint.settings("tokenizer.json"):
            added = definition.get("added_tokens", [])
            return {token["content"]: int(token["id"]) for token in added if token["special"]}
        if words := checkpoint.find("vocab.txt"):
            ids, reserved = read_word_list(words), [*_WORDPIECE_SPECIALS]
        else:
            ids = checkpoint.settings("vocab.json")
            reserved = [*_BYTE_SPECIALS] if has_markers(checkpoint, ids) else ["<|endoftext|>"]
        return {word: int(ids[word]) for word in reserved if word in ids}
    except UsageError:
        raise
    except (KeyError, TypeError, ValueError, OSError) as error:
        raise damaged(checkpoint, error) from None


def valid_ids(stated: Iterable[Any], vocab_size: int) -> list[int]:
    """Of settings that each hold an id or a list. A shrunken model's often keep ids it lacks."""
    ids = (item for value in stated for item in (value if isinstance(value, list) else [value]))
    return [item for item in ids if type(item) is int and 0 <= item < vocab_size]


def has_markers(checkpoint: Checkpoint, ids: dict[str, int]) -> bool:
    """Whether a byte-level vocabulary is used as RoBERTa's and BART's are, and not as GPT-2's."""
    named = checkpoint.settings("tokenizer_config.json").get("tokenizer_class")
    kind = named or checkpoint.settings("config.json").get("model_type")
    return "<s>" in ids and kind not in ("GPT2Tokenizer", "GPT2TokenizerFast", "gpt2")


def read_word_list(path: Path) -> dict[str, int]:
    """WordPiece's vocab.txt. Not `splitlines`: some of its separators are entries."""
    lines = path.read_text("utf-8-sig").removesuffix("\n").split("\n")
    return {line.rstrip(): index for index, line in enumerate(lines)}


def damaged(checkpoint: Checkpoint, error: Exception) -> UsageError:
    cause = f"it lacks {error}" if isinstance(error, KeyError) else repr(error)
    return UsageError(f"The tokenizer of {checkpoint} is damaged ({cause:.200}). Save it again.")
