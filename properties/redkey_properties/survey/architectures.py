"""The architectures of the installed transformers, each as tiny subjects."""

from difflib import get_close_matches
from fnmatch import fnmatchcase
from functools import partial

from redkey_properties.adapters.hf.kind import classes_of, usual_head
from redkey_properties.adapters.hf.subject import from_transformers
from redkey_properties.adapters.hf.tiny import (
    default_config,
    gist,
    outline,
    tiny_config,
    tiny_subject,
)
from redkey_properties.frameworks import import_optional
from redkey_properties.subjects.base import Function
from redkey_properties.subjects.models import Model
from redkey_properties.subjects.port import Port
from redkey_spec.errors import UsageError, suggest

_AUTOS = {
    "seq2seq": "AutoModelForSeq2SeqLM",
    "causal": "AutoModelForCausalLM",
    "masked": "AutoModelForMaskedLM",
}


class Unreached(Exception):
    """No tiny model of this architecture could be built that runs on text alone."""


def architectures(patterns: list[str]) -> list[str]:
    """Names such as causal/llama. A pattern matches the whole name, or either half."""
    names = [
        f"{head}/{model_type}"
        for head, auto in _AUTOS.items()
        for model_type, class_name in classes_of(auto).items()
        # BART's masked model is its sequence-to-sequence one, under a second name.
        if head == "seq2seq" or class_name not in classes_of(_AUTOS["seq2seq"]).values()
    ]

    def matching(pattern: str) -> list[str]:
        found = [n for n in names if any(fnmatchcase(part, pattern) for part in (n, *n.split("/")))]
        if not found:
            near = get_close_matches(pattern, {*names, *(n.partition("/")[2] for n in names)}, n=1)
            advice = suggest(pattern, near or _AUTOS)
            raise UsageError(f"No architecture matches {pattern!r}. {advice}")
        return found

    return sorted({name for pattern in patterns or ["*"] for name in matching(pattern)})


def subjects(architecture: str) -> list[Model]:
    """One for eager attention, and one for sdpa if the architecture has it."""
    transformers = import_optional("transformers", "hf")
    head, model_type = architecture.split("/")
    build = getattr(transformers, _AUTOS[head]).from_config
    configure = partial(default_config, model_type, causal=head == "causal")
    try:
        has_sdpa = getattr(transformers, classes_of(_AUTOS[head])[model_type])._supports_sdpa
        ways = ("eager", "sdpa") if has_sdpa else ("eager",)
        builds = {way: partial(build, attn_implementation=way) for way in ways}
        return [tiny_subject(builds[way], configure(), f"{architecture}/{way}") for way in builds]
    except Exception as error:  # each architecture refuses in its own way
        reason = f"No tiny copy runs on text alone ({gist(error)})"
    try:
        outline(build, configure())
    except Exception as error:
        reason = f"Its default configuration does not build ({gist(error)})"
    raise Unreached(reason)


def ports(architecture: str) -> list[Port]:
    """transformers as its own port: as it loads by default, and with eager attention."""
    from redkey_properties.adapters.hf.quiet import quietly

    transformers = import_optional("transformers", "hf")
    head, model_type = architecture.split("/")
    class_name = classes_of(_AUTOS[head])[model_type]

    def load(folder: str, attention: str | None) -> Function:
        # No auto class takes the checkpoint of a multimodal family's text model alone.
        with quietly():
            # A family may run on another's class, which would fill in that one's defaults.
            settings = transformers.AutoConfig.from_pretrained(folder)
            model = getattr(transformers, class_name).from_pretrained(
                folder, config=settings, dtype="float32", attn_implementation=attention
            )
        return from_transformers(model).forward

    def port(way: str, attention: str | None) -> Port:
        name, loader = f"{architecture}/{way}", partial(load, attention=attention)
        return Port(loader, family=model_type, config=config, arrays="torch", name=name)

    try:
        with quietly():
            config = None
            # A family stands for its usual head. Another is a port of one configuration.
            if usual_head(default_config(model_type, causal=False)) != _AUTOS[head]:
                build = getattr(transformers, _AUTOS[head]).from_config
                config = tiny_config(build, default_config(model_type, head == "causal")).to_dict()
                config["architectures"] = [class_name]
            return [port("default", None), port("eager", "eager")]
    except Exception as error:  # each architecture refuses in its own way
        raise Unreached(gist(error)) from None
