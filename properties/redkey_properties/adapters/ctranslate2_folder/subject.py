"""A CTranslate2 folder as a subject. Its facts come from its files, and from declarations."""

import json
import logging
import os
import warnings
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from redkey_impl.checkpoints.files import read_json
from redkey_properties.adapters.ctranslate2_folder.files import (
    Variable,
    read_model,
    read_vocabulary,
)
from redkey_properties.adapters.ctranslate2_folder.models import (
    EncoderModel,
    GeneratorModel,
    TranslatorModel,
)
from redkey_properties.adapters.ctranslate2_folder.zero_start import ZeroStart
from redkey_properties.adapters.formats import Formats
from redkey_properties.adapters.kinds import declared_kind
from redkey_properties.frameworks import import_optional
from redkey_properties.subjects.models import Decoder, Encoder, EncoderDecoder, Model
from redkey_spec.errors import Caution, UsageError

# For each specification: its kind, and the class of CTranslate2 that runs it.
_KINDS: dict[str, tuple[type[Model], str]] = {
    "TransformerEncoderSpec": (Encoder, "Encoder"),
    "TransformerDecoderSpec": (Decoder, "Generator"),
    "TransformerSpec": (EncoderDecoder, "Translator"),
}
_UNBOUNDED_LENGTH = 512  # without a table of positions there is no end, and the files tell none
_DEFAULT_TOKENS = {"unk": "<unk>", "bos": "<s>", "eos": "</s>", "decoder_start": "<s>"}
# A Translator adds markers around a source, which is a tokenizer's work. It also skips a source
# that holds only markers, so they get a name that no token has.
_PLAIN_SOURCE: dict[str, Any] = {"add_source_bos": False, "add_source_eos": False}
_PLAIN_SOURCE |= dict.fromkeys(("bos_token", "eos_token"), "<no such token>")
_PROCESSOR = Path("/proc/cpuinfo")

Variables = dict[str, Variable]


def from_ctranslate2(folder: str | os.PathLike[str], /, **declared: Any) -> Model:
    """`declared` takes `kind` and the subject's keywords, and overrides what the files say."""
    folder = Path(folder)
    specification, variables = read_model(folder / "model.bin")
    if specification not in _KINDS:
        raise UsageError(
            f"{folder} holds a {specification!r:.60}. redkey checks only CTranslate2's text "
            "models: an Encoder, a Generator or a Translator."
        )
    kind, runner = _KINDS[specification]
    if "kind" in declared:
        declared_kind(declared.pop("kind"), [kind], f"{folder} is for CTranslate2's {runner}")
    config = read_json(folder / "config.json") if (folder / "config.json").exists() else {}
    source, tokens = _vocabularies(folder, kind)
    engine = _load(folder, runner, config)
    if engine.compute_type.startswith("int8") and _int8_overflows():
        advice = (
            "On this processor CTranslate2's int8 products overflow, so a sound folder may depart "
            "from its original. Set CT2_USE_MKL=1, here and wherever the model runs."
        )
        warnings.warn(Caution(advice), stacklevel=2)

    vocab_size = declared.get("vocab_size", min(len(source), len(tokens)))
    limit = vocab_size if isinstance(vocab_size, int) else 0  # the subject refuses anything else
    words = {name: config.get(f"{name}_token", usual) for name, usual in _DEFAULT_TOKENS.items()}
    named = {name: tokens.index(word) for name, word in words.items() if word in tokens[:limit]}
    special = {*named.values(), *_ambiguous(source), *_ambiguous(tokens)}
    facts: dict[str, Any] = {
        "vocab_size": vocab_size,
        "max_length": _length(variables),
        "special_ids": sorted(token for token in special if token < limit),
        # Without `layers`, since the window may be that of only some of them.
        "window": min(_settings(variables, "sliding_window"), default=None),
        "precision": _formats(variables, engine.compute_type).precision,
        "parameters": {name: one.shape for name, one in variables.items() if one.shape},
    }
    if kind is Encoder:
        encoder, types = EncoderModel(engine), variables.get("encoder/embeddings_1/weight")
        segmented = types and types.shape[0] > 1  # RoBERTa has one, and can't be told of a second
        facts["forward"] = encoder.forward_with_segments if segmented else encoder.forward
        return kind(**facts | declared)

    eos_id = declared.setdefault("eos_id", named.get("eos"))
    end_ids = [] if eos_id is None else [eos_id]
    if kind is Decoder:
        generator = GeneratorModel(engine, tokens, end_ids)
        facts |= {"forward": generator.forward, "generate": generator.generate}
    else:
        fixed = words["decoder_start"] is not None  # or else it is the user's, such as a language
        translator = TranslatorModel(engine, source, tokens, end_ids, fixed)
        facts |= {"forward": translator.forward, "generate": translator.generate if fixed else None}
        facts |= {"start_id": named.get("decoder_start"), "fixed_start": fixed}
        if fixed and _settings(variables, "start_from_zero_embedding"):
            kind = ZeroStart
    return kind(**facts | declared)


def _vocabularies(folder: Path, kind: type[Model]) -> tuple[list[str], list[str]]:
    """The source's tokens and the target's. One stack has the same for both."""
    if kind is not EncoderDecoder:
        return (tokens := read_vocabulary(folder, "vocabulary")), tokens
    source = read_vocabulary(folder, "shared_vocabulary", "source_vocabulary")
    return source, read_vocabulary(folder, "shared_vocabulary", "target_vocabulary")


def _load(folder: Path, runner: str, config: dict[str, Any]) -> Any:
    """It is to read the ids that it is given, as they are."""
    plain = config | _PLAIN_SOURCE if runner == "Translator" else config
    library = import_optional("ctranslate2", "ctranslate2")
    level = library.get_log_level()
    library.set_log_level(logging.ERROR)  # it warns that the CPU computes float16 in float32
    try:
        if plain == config:
            return getattr(library, runner)(str(folder))
        with TemporaryDirectory() as view:  # of the folder, with another config
            Path(view, "config.json").write_text(json.dumps(plain))
            for name in {path.name for path in folder.iterdir()} - {"config.json"}:
                Path(view, name).symlink_to(folder.resolve() / name)
            return getattr(library, runner)(view)
    except (RuntimeError, ValueError, IndexError) as error:
        raise UsageError(
            f"CTranslate2 can't load {folder} ({error!s:.400}). Convert or download it again, or "
            "upgrade ctranslate2."
        ) from None
    finally:
        library.set_log_level(level)


def _int8_overflows() -> bool:
    """Without VNNI, oneDNN adds pairs of products in 16 bits. CTranslate2 takes MKL on Intel."""
    processor = _PROCESSOR.read_text() if _PROCESSOR.is_file() else ""
    mkl = os.environ.get("CT2_USE_MKL", str("GenuineIntel" in processor)).lower() in ("1", "true")
    return "avx2" in processor and "vnni" not in processor and not mkl


def _ambiguous(tokens: list[str]) -> list[int]:
    """The ids that can't be given as text, since another has the same."""
    uses = Counter(tokens)
    return [index for index, token in enumerate(tokens) if uses[token] > 1]


def _settings(variables: Variables, name: str) -> list[int]:
    """Its value in each stack or layer that sets it."""
    return [one.value for path, one in variables.items() if path.endswith(f"/{name}") and one.value]


def _length(variables: Variables) -> int:
    tables = [one for name, one in variables.items() if name.endswith("encodings/encodings")]
    limits = [table.shape[0] for table in tables] or _settings(variables, "max_position_embeddings")
    return min(limits, default=_UNBOUNDED_LENGTH)


def _formats(variables: Variables, compute_type: str) -> Formats:
    """Weights that are stored in a half precision are that coarse, however they are computed."""
    stored = {one.dtype for one in variables.values() if len(one.shape) > 1}
    rounded = (stored | {compute_type}) & {"float16", "bfloat16"}
    if compute_type.startswith("int"):  # int16 uses 10 bits, and has no class of its own
        return Formats(frozenset([8]), frozenset(["int8"]))
    return Formats(frozenset([8] if stored & {"int8", "int16"} else []), frozenset(rounded))
