"""A small tokenizer for a designed checkpoint. No claim uses it, but converters demand one."""

import json
from pathlib import Path

from redkey_properties.probes.numerics.oracles.oracle import Outline


def write_tokenizer(folder: Path, outline: Outline) -> None:
    vocabulary = {f"t{index}": index for index in range(outline.vocab_size)}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "t0"},
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
