"""A trainer's own `train`, on chosen batches, for a few steps that reach nothing outside."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers

from redkey_properties import frameworks
from redkey_properties.adapters.hf.quiet import quietly
from redkey_properties.frameworks import keeping
from redkey_properties.frameworks.modules import in_eval_mode

Batch = dict[str, Any]

_LIBRARIES = "accelerate", "peft", "torch.amp", "torch.nn", "torch.optim", "transformers", "trl"
_NOISE = re.compile("dropout|layerdrop|jitter")  # in the name of a setting
_NOT_FOR_THE_MODEL = "completion_mask", "ref_chosen_logps", "ref_rejected_logps"
_SCHEDULED = 6  # steps: over so few, a schedule that is lost on resuming shows
_MOST_STEPS = 64


@contextmanager
def kept(trainer: Any) -> Iterator[None]:
    """All that training changes in a trainer, apart from the values of tensors."""
    with keeping.kept(trainer, _is_of_training), frameworks.seeded(trainer.args.seed):
        yield


def _is_of_training(item: Any) -> bool:
    if isinstance(item, torch.nn.Module):
        return True
    if isinstance(item, type | torch.Tensor | transformers.PreTrainedTokenizerBase):
        return False
    homes = (base.__module__ for base in type(item).__mro__)
    return hasattr(item, "__dict__") and any(home.startswith(_LIBRARIES) for home in homes)


class _Done(BaseException):
    """Ends `train` before its last words, in which a callback may save or publish the model."""


@dataclass
class _Conductor(transformers.TrainerCallback):  # type: ignore[misc]
    after: Callable[[int], bool]
    saves: Callable[[int], bool]

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self.after(state.global_step):
            raise _Done

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.on_train_begin(args, state, control)
        control.should_log = control.should_evaluate = control.should_training_stop = False
        control.should_save = self.saves(state.global_step)


@dataclass(frozen=True)
class Loop:
    trainer: Any

    def run(
        self,
        steps: Sequence[Sequence[Batch]],
        after: Callable[[int], bool],
        folder: str = "",
        saves: Callable[[int], bool] = lambda taken: False,
        resume: int = 0,
        steady: bool = False,
    ) -> None:
        trainer = self.trainer
        batches = [batch for step in islice(cycle(steps), _MOST_STEPS) for batch in step]
        with kept(trainer), TemporaryDirectory() as scratch, suppress(_Done):
            self._keep_to_itself(folder or scratch)
            trainer.args.gradient_accumulation_steps = len(steps[0])
            if steady:
                self._steady()
            trainer.get_train_dataloader = lambda: torch.utils.data.DataLoader(
                batches, collate_fn=lambda items: deepcopy(items[0])
            )
            trainer.add_callback(_Conductor(after, saves))
            with torch.compiler.set_stance("force_eager"), quietly():
                trainer.train(str(Path(folder, f"checkpoint-{resume}")) if resume else None)

    def backward(self, batch: Batch, dropout: bool) -> None:
        """The optimiser is not reached."""

        def step(taken: int) -> bool:
            trainer, batches = self.trainer, iter([deepcopy(batch)])
            (inputs,), count = trainer.get_batch_samples(batches, 1, trainer.args.device)
            trainer.current_gradient_accumulation_steps = 1
            trainer.training_step(trainer.model_wrapped, inputs, count)
            return True

        self.run([[batch]], step, steady=not dropout)

    def outputs(self, batch: Batch) -> Any:
        output = self._called(batch)
        return output.logits if "logits" in output else torch.cat(output[-2:], dim=-1)

    def weighs_tokens(self, batch: Batch) -> bool:
        with suppress(TypeError, AttributeError, KeyError):
            twice = 2 * batch["labels"].numel()
            told = self._called(batch, num_items_in_batch=twice).loss
            return bool(told < 0.75 * self._called(batch).loss)
        return False

    def _called(self, batch: Batch, **more: Any) -> Any:
        model, device = self.trainer.model, self.trainer.args.device
        inputs = {
            key: item.to(device) if torch.is_tensor(item) else item
            for key, item in batch.items()
            if key not in _NOT_FOR_THE_MODEL
        }
        if not model.config.is_encoder_decoder and hasattr(model.config, "use_cache"):
            inputs["use_cache"] = False  # with a cache, packed rows are read as one document
        with torch.no_grad(), in_eval_mode([model]):
            return model(**inputs, **more)

    def _keep_to_itself(self, folder: str) -> None:
        trainer, args = self.trainer, self.trainer.args
        settings: Mapping[str, Any] = {
            "output_dir": folder,
            "warmup_steps": 0,
            # A schedule with settings of its own may need room for them.
            "max_steps": max(args.max_steps, 10_000) if args.lr_scheduler_kwargs else _SCHEDULED,
            **dict.fromkeys(("push_to_hub", "eval_on_start", "auto_find_batch_size"), False),
        }
        vars(args).update(settings)
        trainer.model_init = None
        # Moving a model copies all its weights if the loss is being taken in float64.
        trainer.accelerator.device_placement &= trainer.model.device.type != args.device.type
        trainer.accelerator.free_memory = lambda: None  # it collects all garbage, which is slow
        printers = transformers.ProgressCallback, transformers.PrinterCallback
        trainer.callback_handler.callbacks = [
            each
            for each in trainer.callback_handler.callbacks
            if not isinstance(each, printers) and not _reports_elsewhere(each)
        ]

    def _steady(self) -> None:
        self.trainer.neftune_noise_alpha, self.trainer.args.max_grad_norm = None, 0
        for module in self.trainer.model.modules():
            if isinstance(module, torch.nn.Dropout):
                module.p = 0.0
            for settings in vars(module), getattr(getattr(module, "config", None), "__dict__", {}):
                for key, value in settings.items():
                    if type(value) is float and _NOISE.search(key):
                        settings[key] = 0.0


def _reports_elsewhere(callback: Any) -> bool:
    """To a tracker, a notebook or a progress bar."""
    homes = (base.__module__ for base in type(callback).__mro__)
    return any(
        home.startswith(("transformers.integrations", "transformers.utils")) for home in homes
    )
