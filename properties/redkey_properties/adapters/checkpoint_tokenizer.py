"""A checkpoint's tokenizer, on either major release of the `tokenizers` library."""

import json
import unicodedata
from itertools import pairwise
from typing import Any, NamedTuple

from redkey_properties.adapters.hub import Checkpoint
from redkey_properties.adapters.tokenizer_files import (
    added_tokens,
    gives_segments,
    read_definition,
    read_settings,
    word_for,
)
from redkey_properties.adapters.tokenizer_json import compiled
from redkey_properties.adapters.vocabulary import damaged
from redkey_properties.frameworks import import_optional
from redkey_properties.subjects.text import Encoding
from redkey_spec.errors import UsageError
from redkey_spec.texts import cleaned_up


class Piece(NamedTuple):
    """A token of a text, and the characters that it stands for, with any space around them."""

    token: int
    start: int
    end: int


class CheckpointTokenizer:
    """It never pads, and cuts a text only at `max_length` tokens, if that is given."""

    def __init__(
        self, checkpoint: Checkpoint, max_length: int | None = None, lowercase: bool = False
    ) -> None:
        library = import_optional("tokenizers", "hub")
        try:
            self._settings = settings = read_settings(checkpoint)
            definition = read_definition(checkpoint, settings)
            truncation = _truncation(max_length, settings.get("truncation_side", "right"))
            text = json.dumps(definition | {"padding": None, "truncation": truncation})
            tokenizer = library.Tokenizer.from_str(text)
            if lowercase:
                steps = filter(None, [library.normalizers.Lowercase(), tokenizer.normalizer])
                tokenizer.normalizer = library.normalizers.Sequence(list(steps))
            added = added_tokens(checkpoint, settings, definition)
            tokenizer.add_tokens([library.AddedToken(it.pop("content"), **it) for it in added])
            self._tokenizer = compiled(tokenizer)
        except UsageError:
            raise
        except Exception as error:  # the library raises no narrower class
            raise damaged(checkpoint, error) from None
        self._continuation = definition["model"].get("continuing_subword_prefix")
        self._merges_bytes = "merges" in definition["model"]
        usual = "<mask>" if self.id_of("[MASK]") is None else "[MASK]"
        self.mask = word_for(settings, "mask_token", usual)

    def id_of(self, token: str) -> int | None:
        return self._tokenizer.token_to_id(token)  # type: ignore[no-any-return]

    def encode(self, text: str, second: str | None = None, marked: bool = True) -> Encoding:
        """With the markers that the model expects, such as [CLS]."""
        texts = [text if second is None else (text, second)]
        [encoding] = self._tokenizer.encode_batch(texts, add_special_tokens=marked)
        if gives_segments(self._settings):
            return Encoding(encoding.ids, encoding.type_ids)
        return Encoding(encoding.ids, [0] * len(encoding.ids))

    def decode(self, ids: list[int]) -> str:
        """Special tokens stay, as T5's sentinels must."""
        text: str = self._tokenizer.decode(ids, skip_special_tokens=False)
        if self._settings.get("clean_up_tokenization_spaces") and not self._merges_bytes:
            return cleaned_up(text)
        return text

    def pieces(self, text: str) -> list[Piece]:
        """The tokens of a text, without markers.

        The library gives no offsets since its release 1.0. But a text that is cut where a token
        ends has the same tokens up to there, so trying each cut finds the ends.
        """
        cuts = [text[:end] for end in range(len(text) + 1)]
        encoded = [it.ids for it in self._tokenizer.encode_batch(cuts, add_special_tokens=False)]
        ids = encoded[-1]
        ends = {len(part): end for end, part in enumerate(encoded) if part == ids[: len(part)]}
        # The tokens that share one character, as bytes do, all stand for it.
        return [
            Piece(token, ends[before], ends[after])
            for before, after in pairwise(sorted(ends))
            for token in ids[before:after]
        ]

    def continues_word(self, piece: Piece, text: str) -> bool:
        """By WordPiece's mark, or else if letters, digits or signs go on across its start."""
        if self._continuation:
            return bool(self._tokenizer.id_to_token(piece.token).startswith(self._continuation))
        if not piece.start:
            return False
        before, first = map(_character_class, text[piece.start - 1 : piece.start + 1])
        return before == first != "space"


def _truncation(max_length: int | None, side: str) -> dict[str, Any] | None:
    if max_length is None:
        return None
    usual = {"strategy": "LongestFirst", "stride": 0}
    return usual | {"max_length": max_length, "direction": side.title()}


def _character_class(character: str) -> str:
    classes = {"L": "letter", "M": "letter", "N": "digit"}
    return (
        "space" if character.isspace() else classes.get(unicodedata.category(character)[0], "sign")
    )
