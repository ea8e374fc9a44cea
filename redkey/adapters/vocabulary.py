"""A checkpoint's tokenizer, from whichever files it has."""

from pathlib import Path
from typing import Any

from redkey_impl.checkpoints.files import read_json
from redkey_spec.errors import UsageError, import_optional

_WORDPIECE_SPECIALS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")
_BYTE_SPECIALS = ("<s>", "<pad>", "</s>", "<unk>", "<mask>")


def special_tokens(folder: Path) -> dict[str, int]:
    """The reserved entries of the vocabulary, if there is one. This needs no tokenizer library."""
    try:
        if (folder / "tokenizer.json").exists():
            added = read_json(folder / "tokenizer.json").get("added_tokens", [])
            return {token["content"]: int(token["id"]) for token in added if token["special"]}
        if (folder / "vocab.txt").exists():
            words = (folder / "vocab.txt").read_text("utf-8-sig").split("\n")
            return {word: words.index(word) for word in _WORDPIECE_SPECIALS if word in words}
        ids = read_json(folder / "vocab.json") if (folder / "vocab.json").exists() else {}
        reserved = _BYTE_SPECIALS if "<s>" in ids else ("<|endoftext|>",)
        return {word: int(ids[word]) for word in reserved if word in ids}
    except UsageError:
        raise
    except (KeyError, TypeError, ValueError, OSError) as error:
        raise _damaged(folder, error) from None


def load_tokenizer(folder: Path) -> Any:
    """A tokenizer of the `tokenizers` library, which neither pads nor truncates."""
    tokenizers = import_optional("tokenizers", "hub")
    try:
        if (folder / "tokenizer.json").exists():
            tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        elif (folder / "vocab.txt").exists():
            tokenizer = _wordpiece(tokenizers, folder)
        elif "Ġ" in _byte_vocabulary(folder):
            tokenizer = _byte_level(tokenizers, folder)
        else:
            raise UsageError(
                f"{folder} has no tokenizer.json. Save the model's tokenizer there, with "
                "transformers' AutoTokenizer and save_pretrained."
            )
    except UsageError:
        raise
    except Exception as error:  # the library raises no narrower class
        raise _damaged(folder, error) from None
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def _wordpiece(tokenizers: Any, folder: Path) -> Any:
    path = folder / "tokenizer_config.json"
    settings = read_json(path) if path.exists() else {}
    return tokenizers.BertWordPieceTokenizer(
        str(folder / "vocab.txt"),
        lowercase=settings.get("do_lower_case", True),
        strip_accents=settings.get("strip_accents"),
        handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
    )


def _byte_vocabulary(folder: Path) -> dict[str, Any]:
    return read_json(folder / "vocab.json") if (folder / "merges.txt").exists() else {}


def _byte_level(tokenizers: Any, folder: Path) -> Any:
    """GPT-2's. RoBERTa and BART add markers at both ends, and a mask that takes its space."""
    files = (str(folder / name) for name in ("vocab.json", "merges.txt"))
    tokenizer, specials = tokenizers.ByteLevelBPETokenizer(*files), special_tokens(folder)
    tokenizer.add_special_tokens(
        [tokenizers.AddedToken(word, lstrip=word == "<mask>") for word in specials]
    )
    if "<s>" in specials:
        ends = [(word, specials[word]) for word in ("</s>", "<s>")]
        tokenizer.post_processor = tokenizers.processors.RobertaProcessing(
            *ends, add_prefix_space=False
        )
    return tokenizer


def _damaged(folder: Path, error: Exception) -> UsageError:
    return UsageError(f"The tokenizer in {folder} is damaged ({error!r:.200}). Save it again.")
