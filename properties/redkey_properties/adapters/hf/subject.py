"""A transformers model as a subject, with all that can be read off it declared."""

import re
from collections.abc import Mapping
from inspect import signature
from typing import Any

from redkey_properties.adapters.hf.auxiliary import has_auxiliary_loss
from redkey_properties.adapters.hf.calls import Calls, OneStack, TwoStacks
from redkey_properties.adapters.hf.heads import TaskHead, has_second_head
from redkey_properties.adapters.hf.kind import has_language_head, has_loss_of, kind_of
from redkey_properties.adapters.hf.peft import base_parameters, virtual_tokens
from redkey_properties.adapters.hf.reach import reach_of
from redkey_properties.adapters.hf.text_side import with_text_side
from redkey_properties.adapters.vocabulary import valid_ids
from redkey_properties.frameworks import import_optional, unwrap
from redkey_properties.frameworks.signatures import signature_of, takes_any_keyword, unwrapped
from redkey_properties.subjects.base import Implied
from redkey_properties.subjects.models import Encoder, EncoderDecoder, Model
from redkey_spec.configs.config import Config
from redkey_spec.configs.config_json import from_json
from redkey_spec.configs.edges import edges_in
from redkey_spec.errors import UsageError

_LENGTH_KEYS = (
    "max_position_embeddings",
    "max_encoder_position_embeddings",
    "max_decoder_position_embeddings",
    "max_target_positions",
    "max_seq_len",
    "n_positions",
)
_ANY_LENGTH = 2048  # for a model that states no limit, as with ALiBi or a recurrence
_POSITION_TABLE = re.compile(r"(^|\.)(wpe|embed_positions|positions?_embed\w*|pos_encoding)$")


def from_transformers(model: Any, tokenizer: Any = None, **keywords: Any) -> Model:
    """A transformers model as an `Encoder`, a `Decoder` or an `EncoderDecoder`.

    Its outputs are logits, or hidden states if it has no language head. A task's head is held
    against an original's. The tokenizer tells the special ids. `keywords` add to what is declared,
    or replace it; `kind` is "encoder" or "decoder". A model in a wrapper, such as torch.compile's,
    is called through that wrapper.
    """
    outermost, model = model, _held_by(model)
    wrapper = None if outermost is model else outermost
    config = model.config.get_text_config(decoder=True)
    if not hasattr(config, "vocab_size"):
        raise UsageError(f"{type(model).__name__} does not read text: it has no vocab_size.")
    kind, has_head = kind_of(model, keywords.pop("kind", None)), has_language_head(model)
    tokens = _tokens(model, tokenizer, config.vocab_size)
    tokens |= {key: keywords[key] for key in tokens.keys() & keywords.keys()}  # `generate` too
    # A wrapper can't be asked to run the body alone, so there a task's head runs too.
    is_one_piece = model.base_model is model and "start_logits" in Calls(model).fields  # T5's spans
    has_task = not has_head and (model.base_model is not model or is_one_piece)
    if has_task and type(wrapper).__module__.startswith("peft."):  # its layers are in the body
        wrapper = None
    below_head = wrapper is not None and has_task
    if (
        below_head
        and kind is not Encoder
        and (kind is EncoderDecoder or config.pad_token_id is None)
    ):
        raise UsageError(
            f"The head of {type(model).__name__} may refuse redkey's rows, and a wrapper always "
            "runs it. Wrap the model's `base_model` instead."
        )
    stacks: type[OneStack | TwoStacks] = TwoStacks if kind is EncoderDecoder else OneStack
    calls = stacks(
        model if has_head or below_head else model.base_model,
        _first_position(model),
        {
            "pad_token_id": tokens["pad_id"],
            "eos_token_id": tokens["eos_id"],
            "decoder_start_token_id": tokens["start_id"],
        },
        wrapper,
        below_head or is_one_piece,
    )
    extras = {extra for extra, argument in calls.arguments.items() if calls.takes(argument)}
    if getattr(config, "type_vocab_size", 0) != 2:
        extras.discard("segments")
    if kind is Encoder and "keep" not in extras:  # `pad_id` would say that it reads it from the ids
        tokens["pad_id"] = None
    can_step = not calls.below_head and calls.cache_name and calls.returns(calls.cache_name)
    has_loss = has_head and calls.takes("labels") and has_loss_of(model, kind)
    adds_to_it = has_loss and has_auxiliary_loss(model, wrapper)
    head = TaskHead(model, calls.first_position, calls.tokens, outermost, beside_logits=has_head)
    task_head = head.of_two_stacks if kind is EncoderDecoder else head.of_one_stack
    methods = {
        "forward": calls.forward,
        "task_head": task_head if has_task or has_second_head(model) else None,
        "encode": calls.encode if isinstance(calls, TwoStacks) else None,
        "step": calls.step if can_step else None,
        "generate": calls.generate if has_head and model.can_generate() else None,
        "loss": calls.loss if has_loss else None,
        "auxiliary_loss": calls.auxiliary_loss if adds_to_it else None,
    }
    counts_slots = _position_tables(model) and "positions" not in extras
    facts = {
        "name": type(model).__name__,
        "arrays": "torch",
        "vocab_size": config.vocab_size,
        "max_length": _max_length(config, calls),
        "padding": Implied("right" if counts_slots else "both"),
        "edges": edges_in(config.to_dict()),
        "tokenize": getattr(tokenizer, "encode", None),
        "parameters": base_parameters(model),
        "config": known_config(model.config.to_dict(), model),
        **{name: value for name, value in tokens.items() if name in kind.__dataclass_fields__},
        **reach_of(model, kind),
        **{name: calls.offer(method, extras) for name in kind.CALLS if (method := methods[name])},
    }
    if prompt := virtual_tokens(unwrapped(outermost)):
        facts = _behind_a_prompt(facts, calls, prompt, kind)
    return with_text_side(kind(**facts | keywords), model, tokenizer)


def _behind_a_prompt(
    facts: dict[str, Any], calls: Any, prompt: int, kind: type[Model]
) -> dict[str, Any]:
    """PEFT's virtual tokens have slots in the cache, positions and losses of their own."""

    def forward(ids: Any, keep: Any = None) -> Any:
        return unwrap(calls.forward(ids, keep))[:, -ids.shape[1] :]

    if not has_language_head(calls.model):
        raise UsageError(
            "A model with PEFT's prompt or prefix tuning is checked only with a language head."
        )
    functions = dict.fromkeys(kind.CALLS) | {"forward": facts["forward"]}
    if kind is not EncoderDecoder:
        functions["forward"] = forward
    limits = {"edges": (), "max_length": facts["max_length"] - prompt, "padding": Implied("right")}
    return facts | functions | limits | {"chunk": None}


def known_config(settings: Mapping[str, Any], model: Any) -> Config | None:
    """The configuration to count parameters by, if the spec has this architecture."""
    try:
        return from_json({**settings, "architectures": [type(model).__name__]})
    except UsageError:
        return None


def _held_by(wrapper: Any) -> Any:
    """The transformers model that this is, or that it passes its keywords on to, as PEFT does."""
    pretrained = import_optional("transformers", "hf").PreTrainedModel
    inner = unwrapped(wrapper)
    if isinstance(inner, pretrained):
        return inner
    takes = signature_of(inner)
    if hasattr(inner, "modules") and takes and takes_any_keyword(takes):
        held = [module for module in inner.modules() if isinstance(module, pretrained)]
        if held and set(held) <= set(held[0].modules()):  # one model, and its own parts
            return held[0]
    raise UsageError(
        f"from_transformers takes a transformers model, bare or wrapped, not {wrapper!r:.60}."
    )


def _tokens(model: Any, tokenizer: Any, vocab_size: int) -> dict[str, Any]:
    """The reserved ids. The model's own word comes before its tokenizer's."""
    configs = [model.config, model.config.get_text_config(decoder=True)]
    sources = [*configs, getattr(model, "generation_config", None), tokenizer]

    def first(*keys: str) -> int | None:
        stated = (getattr(source, key, None) for key in keys for source in sources)
        return next(iter(valid_ids(stated, vocab_size)), None)

    # Placeholders for images and the like are special too.
    settings = (item for config in configs for item in vars(config).items())
    named = [value for key, value in settings if key.endswith(("token_id", "token_index"))]
    named.append(getattr(tokenizer, "all_special_ids", None))
    return {
        "pad_id": first("pad_token_id"),
        "mask_id": first("mask_token_id"),
        "eos_id": first("eos_token_id"),
        "start_id": first("decoder_start_token_id", "bos_token_id"),
        "special_ids": sorted({*valid_ids(named, vocab_size)}),
    }


def _position_tables(model: Any) -> list[Any]:
    return [module for name, module in model.named_modules() if _POSITION_TABLE.search(name)]


def _first_position(model: Any) -> int:
    """RoBERTa and its kin keep a row of the table for padding, and start after it."""
    usual = (ids for name, ids in model.named_buffers() if name.endswith("embeddings.position_ids"))
    if start := next((int(ids.min()) for ids in usual if not ids.is_meta), 0):
        return start  # Nystromformer's kin keep no such row, and still start later
    tables = (table for table in _position_tables(model) if not _adds_its_offset(table))
    rows = (getattr(table, "padding_idx", None) for table in tables)
    return next((row + 1 for row in rows if row is not None), 0)


def _adds_its_offset(table: Any) -> bool:
    """As XGLM's does. One that reads the ids counts from them, and takes position ids as given."""
    return hasattr(table, "offset") and "input_ids" not in signature(table.forward).parameters


def _max_length(config: Any, calls: Calls) -> int:
    limits = [getattr(config, key, None) for key in _LENGTH_KEYS]
    stated = [limit for limit in limits if type(limit) is int and limit > 0]
    return min(stated) - calls.first_position if stated else _ANY_LENGTH
