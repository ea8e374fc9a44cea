"""The `hf:NAME` target: a transformers checkpoint, by folder or by its name on the hub."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from redkey_properties.adapters.answering import Answering, with_its_pooled
from redkey_properties.adapters.hf.collator import collator_subject
from redkey_properties.adapters.hf.kind import HEADS, classes_of, has_language_head, usual_head
from redkey_properties.adapters.hf.peft import Adapter, adapter_at
from redkey_properties.adapters.hf.sentence_models import by_sentence_transformers
from redkey_properties.adapters.hf.subject import from_transformers, known_config
from redkey_properties.adapters.hf.text_side import tokenizer_subject, with_text_side
from redkey_properties.adapters.hf.tiny import (
    LARGEST,
    from_config,
    gist,
    outline,
    tiny_subject,
    with_narrow_copies,
)
from redkey_properties.adapters.hf.weights import fetch, no_conversion, require_safetensors
from redkey_properties.adapters.hub import Checkpoint, local_folder
from redkey_properties.adapters.sentence_folder import embeds, read_embedding
from redkey_properties.frameworks import devices, import_optional
from redkey_properties.subjects.base import Subject
from redkey_properties.subjects.models import Encoder, EncoderDecoder, Model
from redkey_properties.subjects.text import Tokenizer
from redkey_spec.configs.config_json import MOST_LABELS
from redkey_spec.errors import Caution, UsageError

# The largest value of a setting, by how its key ends.
_MOST = {("layer", "layers", "blocks"): 10_000, ("experts", "num_labels"): MOST_LABELS}


@no_conversion()
def load(
    checkpoint: str,
    *,
    tiny: bool = False,
    trust_code: bool = False,
    device: Any = None,
    **declared: Any,
) -> list[Subject]:
    """The model, and for a masked model transformers' own collator too."""
    place, name = str(local_folder(checkpoint) or checkpoint), f"hf:{checkpoint}"
    device = devices.torch_device(device)
    transformers = import_optional("transformers", "hf")
    with explained(checkpoint):
        adapter = adapter_at(place)
    base = adapter.base if adapter else place
    with explained(f"{base}, the base of {checkpoint}" if adapter else checkpoint):
        settings = transformers.PreTrainedConfig.get_config_dict(base)[0]
        _refuse_unknown(base if adapter else checkpoint, settings, trust_code)
        refuse_huge(settings)
        config = transformers.AutoConfig.from_pretrained(base, trust_remote_code=trust_code)
        if tiny:
            return with_its_pooled(_tiny(name, config, trust_code, declared | {"device": device}))
        model = pretrained(base, config, trust_code, adapter, device)
    if adapter:
        with explained(checkpoint):
            model = adapter.added_to(model)
    else:  # counted by the file's own words: transformers rewrites some, such as Flan-T5's tying
        declared = {"config": known_config(settings, model), **declared}
    tokenizer = _tokenizer(place, trust_code, base)
    subject = from_transformers(model, tokenizer, name=name, **declared)
    if not adapter and _is_worth_copying(model, declared):
        builder = from_config(type(model), attn_implementation=model.config._attn_implementation)
        kind = {key: declared[key] for key in declared.keys() & {"kind"}}
        subject = with_narrow_copies(subject, builder, config, **kind)
    subjects = with_its_pooled(_with_its_answers(subject, model, tokenizer, place))
    if isinstance(subject, Encoder) and subject.loss and tokenizer and tokenizer.mask_token:
        subjects.append(collator_subject(tokenizer, name=f"{name} collator"))
    return subjects


@no_conversion()
def load_tokenizer(checkpoint: str, trust_code: bool = False) -> Tokenizer:
    """Without its model's weights."""
    place = str(local_folder(checkpoint) or checkpoint)
    with explained(checkpoint):
        files = _files(place, "tokenizer_config.json")
        limit = files.settings("sentence_bert_config.json").get("max_seq_length")
        limit = limit or files.settings("config.json").get("max_position_embeddings")
    if (tokenizer := _tokenizer(place, trust_code, place)) is None:
        raise UsageError(f"{checkpoint} has no tokenizer that transformers can load.")
    return tokenizer_subject(tokenizer, limit, name=f"hf:{checkpoint} tokenizer")


def _files(place: str, known: str) -> Checkpoint:
    """`known` is a file that it should have."""
    if Path(place).is_dir():
        return Checkpoint(Path(place))
    if not (file := fetch(place, known) or fetch(place, "config.json")):
        raise FileNotFoundError(f"it has no {known}")
    return Checkpoint(Path(file).parent, place)


def _with_its_answers(subject: Model, model: Any, tokenizer: Any, place: str) -> Model:
    """By its head, or as its sentence-transformers files say."""
    try:
        if not fetch(place, "modules.json") or not embeds(files := _files(place, "modules.json")):
            return with_text_side(subject, model, tokenizer)
        steps = read_embedding(files, subject.max_length)
    except UsageError as lack:
        return by_sentence_transformers(with_text_side(subject, model, tokenizer), place, lack)
    hidden = subject
    if has_language_head(model):
        hidden = from_transformers(model.base_model, tokenizer, name=subject.name)
    function = "encode" if isinstance(hidden, EncoderDecoder) else "forward"
    return with_text_side(subject, model, tokenizer, Answering(hidden, function, steps))


def _is_worth_copying(model: Any, declared: dict[str, Any]) -> bool:
    """On a GPU, when quantised, or in code of its own, the width may choose the kernels."""
    is_plain = type(model).__module__.startswith("transformers.models.")
    is_plain &= not hasattr(model.config, "quantization_config") and model.device.type == "cpu"
    return is_plain and model.num_parameters() > LARGEST and declared.keys() <= {"kind", "config"}


def _refuse_unknown(checkpoint: str, settings: dict[str, Any], trust_code: bool) -> None:
    transformers, model_type = import_optional("transformers", "hf"), settings.get("model_type")
    if not settings:
        raise UsageError(f"{checkpoint} has no config.json. Write one with save_pretrained.")
    if model_type in transformers.CONFIG_MAPPING or (trust_code and "auto_map" in settings):
        return
    if "auto_map" in settings:
        raise UsageError(f"{checkpoint} needs its own code. If you trust it, add --trust-code.")
    raise UsageError(
        f"transformers {transformers.__version__} has no model_type {model_type!r:.60}. "
        f"Check the config.json of {checkpoint}, or upgrade transformers."
    )


def refuse_huge(settings: dict[str, Any]) -> None:
    """transformers makes an object for each layer, expert and label before any size is known."""
    for key, value in settings.items():
        if isinstance(value, dict):
            refuse_huge(value)
        for endings, most in _MOST.items():
            if str(key).endswith(endings) and type(value) is int and value > most:
                raise UsageError(f"config.json has {key} = {value:,}; the limit is {most:,}.")


def builder_of(config: Any, trust_code: bool) -> tuple[Any, dict[str, Any]]:
    """The class that has a place for every stored weight, and the options that it needs."""
    transformers = import_optional("transformers", "hf")
    stored = (config.architectures or [""])[0]
    own_code = getattr(config, "auto_map", {}) if trust_code else {}
    autos = [auto for auto in (*HEADS, "AutoModel") if auto in own_code]
    autos += [auto for auto in HEADS if classes_of(auto).get(config.model_type) == stored]
    named: Any = None if autos else getattr(transformers, stored, None)
    if getattr(named, "config_class", None) is type(config):
        # A pretraining model's outputs have no one form, so its language head is taken alone.
        pretrains = classes_of("AutoModelForPreTraining").get(config.model_type) == stored
        if named.can_generate() or not pretrains:
            return named, {}
    auto = autos[0] if autos else usual_head(config) or "AutoModel"
    return getattr(transformers, auto), {"trust_remote_code": trust_code}


def _tiny(name: str, config: Any, trust_code: bool, declared: dict[str, Any]) -> Model:
    builder, options = builder_of(config, trust_code)
    build = from_config(builder, **options)
    try:
        return tiny_subject(build, config, name, **declared)
    except Exception as error:  # each architecture refuses its sizes in its own way
        raise UsageError(
            f"No tiny copy of {name} can be made ({gist(error)}). Check it without --tiny, or "
            "build a small one yourself and hand it to redkey.from_transformers."
        ) from None


def pretrained(
    place: str, config: Any, trust_code: bool, adapter: Adapter | None = None, device: Any = "cpu"
) -> Any:
    builder, options = builder_of(config, trust_code)
    if adapter and adapter.auto:
        adapter.configure(config)
        builder = getattr(import_optional("transformers", "hf"), adapter.auto)
        options = {"trust_remote_code": trust_code}
    size = outline(from_config(builder, **options), config).num_parameters()
    quantised, device = hasattr(config, "quantization_config"), devices.torch_device(device)
    dtype = "auto" if quantised else _dtype_that_fits(place, config, size, device)
    if quantised and device.type != "cpu":  # such weights can't always be moved afterwards
        options["device_map"] = device
    require_safetensors(place, config)
    model, loading = builder.from_pretrained(
        place,
        dtype=dtype,
        use_safetensors=True,  # a pickle can run code
        output_loading_info=True,
        **({"config": config} if adapter else {}),
        **options,
    )
    if missing := sorted(k for k in loading["missing_keys"] if not (adapter and adapter.holds(k))):
        advice = f"{place} lacks {len(missing)} weights, such as {missing[0]}. They are random."
        warnings.warn(Caution(advice), stacklevel=2)
    model = model if quantised else devices.place(model, device)
    for weight in model.parameters():  # many files are misaligned, and their products are slower
        if not quantised and weight.data_ptr() % 16:
            weight.data = weight.data.clone()
    return model.eval()


def _dtype_that_fits(place: str, config: Any, size: int, device: Any) -> str:
    """An accelerator runs the checkpoint's own. A CPU is faster in float32, where that has room."""
    own = getattr(config.dtype, "itemsize", 2)  # bytes for each weight, at least if none is stated
    if not devices.room_for(own * size, device):
        memory = "this machine's memory" if device.type == "cpu" else f"the free memory of {device}"
        other = "" if device.type == "cpu" else ", or name another --device"
        raise UsageError(
            f"{place} has {size:,} parameters, too many for {memory}. "
            f"Add --tiny to check a tiny copy of its architecture{other}."
        )
    return "float32" if device.type == "cpu" and 8 * size <= devices.memory_of() else "auto"


def _tokenizer(place: str, trust_code: bool, base: str) -> Any:
    """An adapter has one of its own, or else its base's."""
    place = place if place == base or fetch(place, "tokenizer_config.json") else base
    auto = import_optional("transformers", "hf").AutoTokenizer
    try:
        tokenizer = auto.from_pretrained(place, trust_remote_code=trust_code)
    except Exception as error:  # the model can be checked without, and the errors have no one class
        if not Path(place).is_dir() or any(Path(place).glob("tokenizer*")):
            advice = f"The tokenizer of {place} can't be loaded, and is left out: {gist(error)}"
            warnings.warn(Caution(advice), stacklevel=2)
        return None
    # Without any file, transformers makes up a tokenizer that has only special tokens.
    return tokenizer if len(tokenizer) > len(tokenizer.all_special_ids) + 1 else None


@contextmanager
def explained(checkpoint: str) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except Exception as error:  # transformers, the hub and its HTTP client each have their own
        if refusal := _hub_refusal(error):
            raise UsageError(f"Can't load {checkpoint}: {refusal}") from None
        if local_folder(checkpoint):
            advice = "Check its files."
        else:
            advice = "There is no such folder; for a model on the hub, check name and network."
        raise UsageError(f"Can't load {checkpoint}: {gist(error)}\n{advice}") from None


def _hub_refusal(error: BaseException | None) -> str:
    """transformers wraps the hub's own error, which tells the cause."""
    errors = import_optional("huggingface_hub.errors", "hf")
    while error is not None:
        if isinstance(error, errors.GatedRepoError):
            return "it is gated. Ask for access on its page, and log in with `hf auth login`."
        if isinstance(error, errors.RepositoryNotFoundError):
            return "there is no such folder, nor such a model on the hub that you may see."
        error = error.__cause__
    return ""
