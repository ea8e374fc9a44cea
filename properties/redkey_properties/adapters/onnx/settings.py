"""What the files beside a graph say about its model, under the names of a config.json."""

from os.path import abspath
from pathlib import Path
from typing import Any

from redkey_impl.checkpoints.files import read_json
from redkey_properties.adapters.onnx.families import ALWAYS_SLIDING
from redkey_spec.errors import UsageError

Settings = dict[str, Any]

LENGTHS = ("max_position_embeddings", "n_positions", "max_seq_len", "n_ctx", "context_length")
SPECIAL = ("pad", "bos", "eos", "cls", "sep", "mask", "decoder_start")
_NUMBERS = (
    *("vocab_size", "type_vocab_size", "num_hidden_layers", "head_dim", *LENGTHS),
    *("sliding_window", "local_attention", "local_radius", "attention_chunk_size"),
    *(f"{name}_token_id" for name in SPECIAL),
)


def file_beside(path: Path, name: str) -> Path | None:
    """On the hub it lies one folder up."""
    folders = Path(abspath(path)).parents[:2]  # noqa: PTH100
    return next(filter(Path.is_file, (folder / name for folder in folders)), None)


def settings_beside(path: Path) -> Settings:
    """From a genai_config.json, and a config.json."""
    settings: Settings = {}
    if (file := path.with_name("genai_config.json")).is_file():
        settings = _checked(_from_genai(read_json(file)), file)
    if config := file_beside(path, "config.json"):
        stated = _checked(read_json(config), config)
        if "sliding_window" in stated:  # the original's word on its window, not the builder's
            settings.pop("layer_types", None)
        settings |= stated
    return settings


def least(*values: Any) -> int | None:
    """The smallest of those values that are positive whole numbers."""
    return min((value for value in values if type(value) is int and value > 0), default=None)


def head_size(settings: Settings) -> int | None:
    width, heads = least(settings.get("hidden_size")), least(settings.get("num_attention_heads"))
    return least(settings.get("head_dim")) or (width // heads if width and heads else None)


def _from_genai(file: Settings) -> Settings:
    model = _section(file, "model")
    decoder = _section(model, "decoder")
    window, layers = _section(decoder, "sliding_window"), decoder.get("num_hidden_layers")
    settings = {key: model[key] for key in _NUMBERS if key in model}
    settings |= {"head_dim": decoder.get("head_size"), "num_hidden_layers": layers}
    # Without a list of layers, the section tells how long prompts are cut up, and is no window.
    if isinstance(sliding := window.get("layers"), list):
        settings["sliding_window"] = window.get("window_size")
        # The builder may drop the window of a family that always has it, and list no layer.
        everywhere = len(sliding) == layers or str(model.get("type")) in ALWAYS_SLIDING
        settings["layer_types"] = ["sliding_attention" if everywhere else "full_attention"]
    return settings


def _section(settings: Settings, key: str) -> Settings:
    return section if isinstance(section := settings.get(key), dict) else {}


def _checked(settings: Settings, file: Path) -> Settings:
    for key in _NUMBERS:
        value = settings.get(key)
        if isinstance(value, float) and value.is_integer():
            settings[key] = int(value)
        elif isinstance(value, float | str):
            raise UsageError(f"In {file}, {key} must be a whole number, not {value!r:.40}.")
    return settings
