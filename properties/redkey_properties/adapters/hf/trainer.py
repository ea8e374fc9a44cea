"""A transformers or TRL trainer as subjects: its batches, its model and its loop."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, wraps
from typing import Any

from redkey_properties.adapters.hf.kind import has_language_head
from redkey_properties.adapters.hf.subject import from_transformers
from redkey_properties.engine.findings import Inapplicable
from redkey_properties.frameworks.modules import in_eval_mode
from redkey_properties.models.harness.budget import SMALL, size_with_logits
from redkey_properties.subjects.base import Function, Subject, library_class
from redkey_properties.subjects.batches import Batches
from redkey_properties.subjects.learner import Trainer
from redkey_properties.subjects.models import Decoder, Model
from redkey_spec.errors import UsageError

# Of a large model's rows: those that it is tried on alone, and those of its own batches.
_LONGEST, _CROPPED = 35, 24


def from_trainer(trainer: Any) -> list[Subject]:
    """A transformers or TRL trainer's batches, its model, and its loop of real steps.

    Checking them leaves the model, the optimiser, the random state and the output folder as they
    were.
    """
    _require_a_plain_one(trainer)
    # These import torch, without which `from redkey import *` must work too.
    from redkey_properties.adapters.hf import trainer_batches as batches
    from redkey_properties.adapters.hf.trainer_loop import Loop, kept

    name, processor = type(trainer).__name__, trainer.processing_class
    tokenizer = getattr(processor, "tokenizer", processor)
    tokenizer = tokenizer if hasattr(tokenizer, "decode") else None
    model = _model(trainer, tokenizer, f"{name} model")
    is_large, loop = size_with_logits(model) >= SMALL, Loop(trainer)
    if is_large:
        model = replace(model, max_length=min(model.max_length, _LONGEST))
    modules = (each for each in vars(trainer).values() if hasattr(each, "named_parameters"))
    steps = Trainer(
        name=f"{name} steps",
        arrays="torch",
        model=model,
        modules=list(dict.fromkeys([trainer.model, *modules])),
        kept=partial(kept, trainer),
        draw=partial(batches.pairs_of_examples, trainer, _CROPPED if is_large else 128),
        halves=batches.halves,
        crossed=batches.crossed,
        backward=loop.backward,
        run=loop.run,
        outputs=loop.outputs,
        weighs_tokens=loop.weighs_tokens,
        shifts=isinstance(model, Decoder) and model.loss is not None,
        accumulates=trainer.args.gradient_accumulation_steps > 1,
        has_pairs=batches.has_pairs(trainer),
        sorts_pairs=any(kind.startswith("aot") for kind in getattr(trainer, "loss_types", ())),
        cannot=_what_does_not_apply(trainer.args),
    )
    return [*_batches(trainer, tokenizer, model, f"{name} batches"), model, steps]


def _require_a_plain_one(trainer: Any) -> None:
    if library_class(trainer) != "Trainer":
        raise UsageError(f"from_trainer takes a transformers or TRL trainer, not {trainer!r:.60}.")
    if trainer.train_dataset is None:
        raise UsageError("The trainer has no train_dataset.")
    if trainer.args.world_size > 1 or trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled:
        raise UsageError("Check the trainer in one process, without DeepSpeed or FSDP.")


def _batches(trainer: Any, tokenizer: Any, model: Model, name: str) -> Sequence[Batches]:
    """A classifier's have no objective that could be tried."""
    from redkey_properties.adapters.hf.trainer_batches import has_pairs, own_loader

    base = getattr(trainer.model, "get_base_model", lambda: trainer.model)()
    if not has_pairs(trainer) and not has_language_head(base):
        return []
    objective = "preference" if has_pairs(trainer) else None
    facts = {"objective": objective, "tokenizer": tokenizer, "vocab_size": model.vocab_size}
    return [Batches(partial(own_loader, trainer), name=name, **facts)]


def _model(trainer: Any, tokenizer: Any, name: str) -> Model:
    module = trainer.model
    with in_eval_mode([module]):
        model = from_transformers(module, tokenizer, name=name)

    def in_eval(function: Function) -> Function:
        @wraps(function)
        def call(*given: Any, **named: Any) -> Any:
            with in_eval_mode([module]):
                return function(*given, **named)

        vars(call)["sets_eval_mode"] = True
        return call

    changes: dict[str, Any] = {
        key: None if key in ("step", "generate") else in_eval(getattr(model, key))
        for key in model.extras
    }
    no_writing = Inapplicable("Training writes no text.")
    changes["cannot"] = dict.fromkeys(("cache", "generation"), no_writing)
    if "_original_forward" in vars(module):  # earlier training has left it in mixed precision
        changes["precision"] = "float16" if trainer.args.fp16 else "bfloat16"
    return replace(model, **changes)


def _what_does_not_apply(args: Any) -> dict[str, str]:
    cannot = {}
    if args.save_only_model:
        cannot["step.resumes"] = "It saves only the model."
    if getattr(args, "loss_type", None) == "dft":
        weighted = "Its loss weighs each token by a probability, which by design has no gradient."
        cannot |= dict.fromkeys(("gradients.derivative", "step.loss", "step.descends"), weighted)
    return cannot
