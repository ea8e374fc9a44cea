"""A small tokenizer for a designed checkpoint. No claim uses it, but converters demand one.

Its words are t0, t1 and so on, each named after its id, with spaces between them.
"""

import json
from pathlib import Path

from redkey_properties.ports.oracles.oracle import Outline

_ROLES = ("eos", "bos", "pad")  # an id that has several is spelt as the first
_NORMAL, _UNKNOWN, _CONTROL = 1, 2, 3  # SentencePiece's types of piece


def write_tokenizer(folder: Path, outline: Outline) -> None:
    """In the formats of both transformers and SentencePiece, beside the folder's config.json."""
    roles = _special_ids(folder, outline)
    special = {token: f"<{role}>" for role, token in reversed(roles.items())}
    words = [special.get(token, f"t{token}") for token in range(outline.vocab_size)]
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    tokenizer = {
        "version": "1.0",
        "added_tokens": [
            {"id": token, "content": special[token], "special": True, **flags}
            for token in sorted(special)
        ],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "post_processor": None,
        "model": {
            "type": "WordLevel",
            "vocab": {word: token for token, word in enumerate(words)},
            "unk_token": words[roles["unk"]],
        },
    }
    # A role that is left out would get its family's usual token, as one id more. Some engines load
    # nothing without a first and a last token, so a special one stands in, or else <unk>.
    settings: dict[str, str | None] = {"pad_token": None}
    settings |= dict.fromkeys(("bos_token", "eos_token"), words[next(iter(roles.values()))])
    settings |= {f"{role}_token": words[token] for role, token in roles.items()}
    settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2))

    types = dict.fromkeys(special, _CONTROL) | {roles["unk"]: _UNKNOWN}
    pieces = (_piece(word, types.get(token, _NORMAL)) for token, word in enumerate(words))
    (folder / "tokenizer.model").write_bytes(b"".join(pieces))


def _special_ids(folder: Path, outline: Outline) -> dict[str, int]:
    """Those of config.json, and for the unknown word the first id that is free."""
    settings = json.loads((folder / "config.json").read_text())
    ids, roles = range(outline.vocab_size), {}
    for role in _ROLES:
        given = settings.get(f"{role}_token_id")
        if (token := given[0] if isinstance(given, list) and given else given) in ids:
            roles[role] = token
    taken = {*roles.values(), *outline.reserved_ids}
    return roles | {"unk": next((token for token in ids if token not in taken), 0)}


def _piece(word: str, kind: int) -> bytes:
    """A SentencePiece model is a protobuf, and needs only its field 1: a list of these."""
    text = (f"\N{LOWER ONE EIGHTH BLOCK}{word}" if kind == _NORMAL else word).encode()
    return _field(1, _field(1, text) + bytes([3 << 3, kind]))  # the type is its field 3


def _field(number: int, content: bytes) -> bytes:
    """Of fewer than 128 bytes, so that its length takes one."""
    return bytes([number << 3 | 2, len(content)]) + content
