"""The sides of a comparison. Each makes a subject of a checkpoint's folder, as a user would."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from redkey_impl import checkpoints
from redkey_impl.checkpoints.inventory import read_config
from redkey_impl.models import AnyModel, tiny_model
from redkey_properties.frameworks import import_optional
from redkey_properties.reference.models import as_subject
from redkey_properties.subjects.base import Subject
from redkey_properties.subjects.models import Decoder, Encoder, EncoderDecoder
from redkey_spec.configs.config_json import to_json
from redkey_spec.configs.presets import FAMILIES


def reference_model(source: str) -> AnyModel:
    """From a folder, or a family's tiny model. It has no EOS, so it writes every token."""
    model = tiny_model(source) if source in FAMILIES else checkpoints.load(source)
    return replace(model, config=replace(model.config, eos_id=None))


def reference(source: str) -> Subject:
    return as_subject(reference_model(source))


def transformers(folder: str) -> Subject:
    """With its default attention, in float32, and with the head that the reference has."""
    library, torch = import_optional("transformers", "hf"), import_optional("torch", "hf")
    config = read_config(Path(folder, "config.json"))
    task = "lm" if config.has_lm_head or "decoder" in config.stacks else "embed"
    kind = getattr(library, to_json(replace(config, task=task, labels=()))["architectures"][0])
    model = kind.from_pretrained(folder, dtype=torch.float32, use_safetensors=True)
    facts: dict[str, Any] = {"vocab_size": config.vocab_size, "max_length": config.max_length}
    facts["arrays"] = "torch"
    if "decoder" not in config.stacks:
        return Encoder(lambda ids: model(ids), **facts)

    # Plain greedy decoding to the full count, whatever the checkpoint prefers.
    model.generation_config = library.GenerationConfig(decoder_start_token_id=config.start_id)
    facts["generate"] = lambda ids, count: model.generate(ids, max_new_tokens=count)
    if "encoder" not in config.stacks:
        return Decoder(lambda ids: model(ids, use_cache=False), **facts)

    def forward(source: Any, target: Any) -> Any:
        return model(source, decoder_input_ids=target, use_cache=False)

    return EncoderDecoder(forward, **facts)
