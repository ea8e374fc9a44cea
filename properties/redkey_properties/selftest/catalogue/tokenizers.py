"""Tokenizers, alone or beside their originals."""

import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from redkey_impl.tokenizer import END, PAD, SPECIAL, START, WORDS
from redkey_properties.reference.texts import byte_pairs, tokenizer_of
from redkey_properties.selftest.catalogue import fault, faults, honest
from redkey_properties.subjects.text import Encoding, Tokenizer
from redkey_spec.claims import tokenizer
from redkey_spec.texts import cleaned_up

Messages = Sequence[Mapping[str, str]]

_UNKNOWN = "[\U00010000-\U0010ffff]"  # to a small vocabulary


def alone(**functions: Any) -> Tokenizer:
    return tokenizer_of(byte_pairs(), **functions)


def port(**functions: Any) -> Tokenizer:
    """With just these functions, and a sound `encode` if that is not among them."""
    sound: dict[str, Any] = {"encode": lambda text: byte_pairs().encode(text)}
    return Tokenizer(**sound | functions, against=alone())


def configured(original_limit: int | None = None, **settings: Any) -> Tokenizer:
    original = replace(byte_pairs(), limit=original_limit)
    return Tokenizer(replace(original, **settings).encode, against=tokenizer_of(original))


def reading(change: Callable[[str], str]) -> Tokenizer:
    return port(encode=lambda text: byte_pairs().encode(change(text)))


def pairing(join: Callable[[str, str], Any]) -> Tokenizer:
    def encode(text: str, pair: str | None = None) -> Any:
        return byte_pairs().encode(text) if pair is None else join(text, pair)

    return port(encode=encode)


def chatting(change: Callable[[Messages], Messages]) -> Tokenizer:
    return port(chat=lambda messages: byte_pairs().chat(change(messages)))


def with_an_unknown_token(text: str) -> list[int]:
    return byte_pairs().encode(re.sub(_UNKNOWN, SPECIAL[PAD], text))


def _spelling_out_the_unknown(text: str) -> list[int]:
    parts = re.split(f"({_UNKNOWN})", text)
    return [START, *(token for part in parts for token in byte_pairs().plain(part)), END]


faults(
    tokenizer.output.id,
    tokens_for_ids=(
        "`encode` gives the tokens' texts.",
        lambda: Tokenizer(lambda text: text.split()),
    ),
    decoded_to_bytes=(
        "`decode` gives bytes.",
        lambda: alone(decode=lambda ids: byte_pairs().decode(ids).encode()),
    ),
)
faults(
    tokenizer.pieces.id,
    each_token_streamed_alone=(
        "The stream decodes each token alone, and so breaks a character of several.",
        lambda: alone(pieces=lambda ids: [byte_pairs().decode([token]) for token in ids]),
    ),
    blank_pieces_not_streamed=(
        "The stream drops a piece that is all white space.",
        lambda: alone(pieces=lambda ids: filter(str.strip, byte_pairs().pieces(ids))),
    ),
)
faults(
    tokenizer.boundaries.id,
    two_start_tokens=("The start token is added twice.", partial(configured, start=(START, START))),
    no_end_token=("No text ends with the end token.", partial(configured, end=())),
)
faults(
    tokenizer.ids.id,
    tokenizer_lower_cases=("It lower-cases the text.", partial(reading, str.lower)),
    tokenizer_strips=("It strips white space from a text's ends.", partial(reading, str.strip)),
    tokenizer_composes=(
        "It joins a letter and its combining mark into one character.",
        partial(reading, partial(unicodedata.normalize, "NFC")),
    ),
    text_ends_at_a_zero_byte=(
        "The text is handed on as a C string.",
        partial(reading, lambda text: text.partition("\0")[0]),
    ),
    zero_width_space_dropped=(
        "It drops an invisible character that the original keeps.",
        partial(reading, lambda text: text.replace("\u200b", "")),
    ),
    one_merge_lost=(
        "The last line of the merges is not read.",
        lambda: configured(merges=byte_pairs().merges[:-1]),
    ),
    space_not_left_to_the_word=(
        "A run of spaces takes the last one too, which belongs to the next word.",
        partial(configured, words=WORDS.replace(r"\s+(?!\S)|", "")),
    ),
    tokenizer_cuts_early=(
        "It cuts a text at 128 tokens, and the original at 256.",
        partial(configured, 256, limit=128),
    ),
    differs_beside_the_unknown=(
        "It spells out what the original calls unknown, and loses the character after it.",
        lambda: Tokenizer(
            lambda text: _spelling_out_the_unknown(re.sub(f"(?<={_UNKNOWN}).", "", text)),
            against=Tokenizer(with_an_unknown_token),
        ),
    ),
)
faults(
    tokenizer.pairs.id,
    pair_encoded_in_reverse=(
        "The second text of a pair comes first.",
        partial(pairing, lambda text, pair: byte_pairs().encode(pair, text)),
    ),
    pair_encoded_as_one_text=(
        "The texts of a pair are joined by a space.",
        partial(pairing, lambda text, pair: byte_pairs().encode(f"{text} {pair}")),
    ),
    pair_encoded_in_one_segment=(
        "The second text of a pair has the first's segment.",
        partial(pairing, lambda *pair: Encoding(ids := byte_pairs().encode(*pair), [0] * len(ids))),
    ),
)
faults(
    tokenizer.chats.id,
    chat_with_two_start_tokens=(
        "The template writes the start token, and another is added.",
        lambda: port(chat=lambda messages: [START, *byte_pairs().chat(messages)]),
    ),
    system_message_lost=(
        "The template leaves the system message out.",
        partial(chatting, lambda turns: [turn for turn in turns if turn["role"] != "system"]),
    ),
    messages_stripped=(
        "The template strips each message, and the original's does not.",
        partial(chatting, lambda turns: [{**t, "content": t["content"].strip()} for t in turns]),
    ),
)
faults(
    tokenizer.decoded.id,
    decoded_text_cleaned_up=(
        "`decode` removes the space before punctuation.",
        lambda: port(decode=lambda ids: cleaned_up(byte_pairs().decode(ids))),
    ),
    decoded_text_stripped=(
        "`decode` strips white space from the text's ends.",
        lambda: port(decode=lambda ids: byte_pairs().decode(ids).strip()),
    ),
)


@fault(tokenizer.no_trace.id)
def stream_keeps_half_a_character() -> Tokenizer:
    """What one stream held back at its end comes out at the start of the next."""
    held: list[int] = []

    def pieces(ids: Sequence[int]) -> Iterator[str]:
        for token in ids:
            held.append(token)
            if not (text := byte_pairs().decode(held)).endswith("\ufffd"):
                held.clear()
                yield text

    return alone(pieces=pieces)


@fault(tokenizer.no_trace.id)
def limit_kept_from_a_pair() -> Tokenizer:
    """A call on a pair turns cutting on, and it stays on."""
    settings = [byte_pairs()]

    def encode(text: str, pair: str | None = None) -> list[int]:
        if pair is not None:
            settings[0] = replace(byte_pairs(), limit=32)
        return settings[0].encode(text, pair)

    return Tokenizer(encode)


@honest
def tokenizer_without_an_original() -> Tokenizer:
    """Its stream gives None while it holds back part of a character."""
    return alone(pieces=lambda ids: [piece or None for piece in byte_pairs().pieces(ids)])


@honest
def tokenizer_with_the_originals_limit() -> Tokenizer:
    """Both cut a text at 128 tokens."""
    return configured(128)


@honest
def differs_inside_the_unknown() -> Tokenizer:
    """It spells out in bytes what the original can only call unknown."""
    return Tokenizer(_spelling_out_the_unknown, against=Tokenizer(with_an_unknown_token))


@honest
def refuses_written_out_special_tokens() -> Tokenizer:
    """It raises an error for a special token in the text, as tiktoken does."""

    def encode(text: str) -> list[int]:
        if any(word in text for word in SPECIAL):
            raise ValueError("The text holds a special token.")
        return byte_pairs().encode(text)

    return port(encode=encode)


@honest
def decode_skips_special_tokens() -> Tokenizer:
    """It leaves them out of the text, and the original writes them."""
    return port(decode=lambda ids: byte_pairs().decode([n for n in ids if n >= len(SPECIAL)]))
