"""A checkpoint's tokenizer files, read as transformers' AutoTokenizer reads them.

tokenizer.json defines the tokenizer, or else the older vocabulary files do. tokenizer_config.json
and its two forerunners may then overrule some of that, and add tokens.

All of it goes to `tokenizers` in the format of tokenizer.json, as its classes differ between its
major releases. transformers would do this for us, but takes seconds to import.
"""

import shlex
from collections.abc import Iterator
from typing import Any

from redkey_properties.adapters.hub import Checkpoint
from redkey_properties.adapters.vocabulary import has_markers, read_word_list, special_tokens
from redkey_spec.errors import UsageError

Settings = dict[str, Any]  # the object in a JSON file, or a part of it

# These take tokenizer.json as it is.
_GENERIC = ("PreTrainedTokenizer", "TokenizersBackend")
# The classes whose older files are read here. None is for a file that names no class.
_WORDPIECE = (None, "BertTokenizer", "DistilBertTokenizer", "ElectraTokenizer")
_BYTE_LEVEL = (None, "GPT2Tokenizer", "RobertaTokenizer", "BartTokenizer")
_WITHOUT_SEGMENTS = (*_GENERIC, "DistilBertTokenizer", "GPT2Tokenizer", "LlamaTokenizer")
_NORMALIZER_KEYS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_CONVERT = (
    "import sys, transformers; "
    "transformers.AutoTokenizer.from_pretrained(sys.argv[1]).save_pretrained(sys.argv[2])"
)


def read_settings(checkpoint: Checkpoint) -> Settings:
    """tokenizer_config.json, with what older releases kept in two more files."""
    named = checkpoint.settings("config.json").get("tokenizer_class")
    settings = {"tokenizer_class": named} | checkpoint.settings("tokenizer_config.json")
    if settings["tokenizer_class"]:
        settings["tokenizer_class"] = settings["tokenizer_class"].removesuffix("Fast")
    for key in ("auto_map", "split_special_tokens", "fast_tokenizer_files"):
        if settings.get(key):
            raise UsageError(f"The tokenizer of {checkpoint} sets {key}, which redkey lacks.")
    if "added_tokens_decoder" not in settings:
        settings |= checkpoint.settings("special_tokens_map.json")
        added = checkpoint.settings("added_tokens.json")
        settings["added_tokens_decoder"] = {added[word]: {"content": word} for word in added}
    return settings


def read_definition(checkpoint: Checkpoint, settings: Settings) -> Settings:
    """In the format of tokenizer.json, without the added tokens of `settings`."""
    if checkpoint.find("tokenizer.json"):
        definition = checkpoint.settings("tokenizer.json")
    else:
        definition = {"version": "1.0", "added_tokens": []} | _from_older(checkpoint, settings)
    if settings["tokenizer_class"] in _GENERIC:
        return definition
    for normalizer in _parts(definition.get("normalizer"), "BertNormalizer"):
        normalizer |= {
            ours: settings[key] for key, ours in _NORMALIZER_KEYS.items() if key in settings
        }
    _follow_sentencepiece(definition, settings)
    if (wanted := settings.get("add_prefix_space")) is not None:
        _set_prefix_space(checkpoint, definition, wanted)
    return definition


def added_tokens(
    checkpoint: Checkpoint, settings: Settings, definition: Settings
) -> list[Settings]:
    """The tokens that are matched whole and that `definition` lacks, in the order of their ids."""
    listed = settings.get("added_tokens_decoder", {})
    tokens = [listed[index] for index in sorted(listed, key=int)]
    if not definition["added_tokens"]:  # RoBERTa's mask takes the space before it
        usual = special_tokens(checkpoint)
        tokens += [{"content": word, "lstrip": word == "<mask>", "special": True} for word in usual]
    named = {word: {"content": word} | flags for word, flags in _named_tokens(settings)}
    merged = {token["content"]: token for token in definition["added_tokens"]}
    present = set(merged)
    for token in [*tokens, *named.values()]:
        merged[token["content"]] = token | merged.get(token["content"], {})
    return [
        {key: token[key] for key in ("content", *_FLAGS) if key in token}
        | ({"special": True} if word in named else {})
        for word, token in merged.items()
        if word not in present
    ]


def gives_segments(settings: Settings) -> bool:
    if "model_input_names" in settings:
        return "token_type_ids" in settings["model_input_names"]
    return settings["tokenizer_class"] not in _WITHOUT_SEGMENTS


def word_for(settings: Settings, role: str, usual: str) -> str:
    """The text of a token such as `mask_token`."""
    token = settings.get(role) or usual
    return str(token["content"] if isinstance(token, dict) else token)


def _named_tokens(settings: Settings) -> Iterator[tuple[str, Settings]]:
    tokens = [value for key, value in settings.items() if key.endswith("_token")]
    for key in ("additional_special_tokens", "extra_special_tokens"):
        more = settings.get(key) or []
        tokens += more.values() if isinstance(more, dict) else more
    for token in tokens:
        if isinstance(token, dict):
            yield token["content"], token
        elif isinstance(token, str) and token:
            yield token, {}


def _from_older(checkpoint: Checkpoint, settings: Settings) -> Settings:
    kind = settings["tokenizer_class"]
    if kind in _WORDPIECE and (words := checkpoint.find("vocab.txt")):
        return _wordpiece(read_word_list(words), settings)
    if kind in _BYTE_LEVEL and (merges := checkpoint.find("merges.txt")):
        ids, lines = checkpoint.settings("vocab.json"), merges.read_text("utf-8-sig").split("\n")
        if "Ġ" in ids:  # the space, among the bytes
            pairs = [line for line in lines if line and not line.startswith("#version")]
            return _byte_level(ids, pairs, settings, has_markers(checkpoint, ids))
    raise _needs_converting(checkpoint, f"has no tokenizer.json for its {kind or 'tokenizer':.60}")


def _wordpiece(ids: dict[str, int], settings: Settings) -> Settings:
    first, last = word_for(settings, "cls_token", "[CLS]"), word_for(settings, "sep_token", "[SEP]")
    return {
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": True,
            "strip_accents": None,
            "lowercase": True,
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "model": {
            "type": "WordPiece",
            "vocab": ids,
            "unk_token": word_for(settings, "unk_token", "[UNK]"),
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
        },
        "post_processor": _template(ids, [first, "A", last], ["B", last], second_type=1),
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
    }


def _byte_level(
    ids: dict[str, int], merges: list[str], settings: Settings, with_markers: bool
) -> Settings:
    """GPT-2's, which adds a marker only on request, or RoBERTa's and BART's with markers."""
    if with_markers:
        first, last = (
            word_for(settings, "cls_token", "<s>"),
            word_for(settings, "sep_token", "</s>"),
        )
        template = _template(ids, [first, "A", last], [last, "B", last], second_type=0)
    else:
        opening, closing = (
            [word_for(settings, role, "<|endoftext|>")] if settings.get(f"add_{role}") else []
            for role in ("bos_token", "eos_token")
        )
        template = _template(ids, [*opening, "A", *closing], [*opening, "B", *closing], 1)
    as_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    return {
        "pre_tokenizer": dict(as_bytes),
        "model": {"type": "BPE", "vocab": ids, "merges": merges},
        "post_processor": template,
        "decoder": as_bytes,
    }


def _template(
    ids: dict[str, int], first: list[str], second: list[str], second_type: int
) -> Settings:
    """`first` has the markers around the text A, and `second` those around a second text, B."""

    def pieces(words: list[str], type_id: int) -> list[Settings]:
        return [
            {"Sequence" if word in ("A", "B") else "SpecialToken": {"id": word, "type_id": type_id}}
            for word in words
        ]

    markers = {*first, *second} - {"A", "B"}
    return {
        "type": "TemplateProcessing",
        "single": pieces(first, 0),
        "pair": pieces(first, 0) + pieces(second, second_type),
        "special_tokens": {w: {"id": w, "ids": [ids[w]], "tokens": [w]} for w in markers},
    }


def _follow_sentencepiece(definition: Settings, settings: Settings) -> None:
    """Older conversions make tokens of stray spaces, which transformers 5 mends on loading."""
    kind, splitter = settings["tokenizer_class"], definition.get("pre_tokenizer") or {}
    if kind == "T5Tokenizer" and splitter.get("type") == "Metaspace":
        steps = [{"type": "WhitespaceSplit"}, splitter]
        definition["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": steps}
    if kind == "LlamaTokenizer" and any(_parts(definition.get("normalizer"), "Prepend")):
        scheme = "always" if settings.get("legacy") else "first"
        spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
        definition |= {"normalizer": None, "pre_tokenizer": spaces}


def _set_prefix_space(checkpoint: Checkpoint, definition: Settings, wanted: bool) -> None:
    stages = [definition.get(key) for key in ("normalizer", "piece_normalizer", "pre_tokenizer")]
    if byte_level := list(_parts(stages, "ByteLevel")):
        byte_level[0]["add_prefix_space"] = wanted
        return
    prepends = any(_parts(stages, "Prepend")) or any(
        part.get("add_prefix_space", part.get("prepend_scheme") != "never")
        for part in _parts(stages, "Metaspace")
    )
    if prepends != wanted and not any(_parts(stages, "BertPreTokenizer")):
        disagreement = f"has add_prefix_space={wanted}, and a tokenizer.json that disagrees"
        raise _needs_converting(checkpoint, disagreement)


def _parts(stage: Any, kind: str) -> Iterator[Settings]:
    """The parts of this type in a stage, which may be a sequence of them."""
    if isinstance(stage, dict) and stage.get("type") == kind:
        yield stage
    elif isinstance(stage, dict | list):
        for inner in stage.values() if isinstance(stage, dict) else stage:
            yield from _parts(inner, kind)


def _needs_converting(checkpoint: Checkpoint, reason: str) -> UsageError:
    folder = "FOLDER" if checkpoint.hub_name else str(checkpoint)
    command = shlex.join(["python", "-c", _CONVERT, str(checkpoint), folder])
    where = ", where FOLDER holds a copy of the model" if checkpoint.hub_name else ""
    return UsageError(f"{checkpoint} {reason}. Have transformers write one{where}:\n{command}")
