"""A transformers model's calls, as the plain functions of a subject."""

import inspect
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, is_dataclass
from functools import cached_property, partial
from typing import Any, get_args

from redkey_properties.adapters.hf.auxiliary import auxiliary_loss
from redkey_properties.frameworks import import_optional
from redkey_properties.frameworks.signatures import layers
from redkey_properties.subjects.base import Function

# The cache goes by another name in older releases, and in some recurrent models.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")


@dataclass(frozen=True)
class Calls:
    """Each method names all the extras there are; `offer` hides those that the model lacks."""

    model: Any
    first_position: int = 0  # the row of the position table that a text starts at
    tokens: dict[str, Any] = field(default_factory=dict)  # the ids that `generate` needs
    wrapper: Any = None  # what is called in the model's place, since the fault may be its own
    below_head: bool = False  # whether outputs are the hidden states that a task's head reads

    def takes(self, argument: str) -> bool:
        return argument in inspect.signature(self.model.forward).parameters

    @cached_property
    def fields(self) -> set[str]:
        """Of its output, as its annotation gives them."""
        annotation = inspect.signature(self.model.forward).return_annotation
        outputs = [kind for kind in (annotation, *get_args(annotation)) if is_dataclass(kind)]
        return {name for kind in outputs for name in kind.__dataclass_fields__}

    def returns(self, name: str) -> bool:
        """Whether its output has this field, for all that its annotation says."""
        return not self.fields or name in self.fields

    @cached_property
    def cache_name(self) -> str:
        return next(filter(self.takes, _CACHE_NAMES), "")

    @property
    def arguments(self) -> dict[str, str]:
        """The model's name for each extra."""
        return {"keep": "attention_mask", "positions": "position_ids", "segments": "token_type_ids"}

    def offer(self, method: Function, extras: Collection[str]) -> Function:
        """One of the methods, as a function that names only these extras."""
        signature = inspect.signature(method)
        named = [
            parameter
            for name, parameter in signature.parameters.items()
            if parameter.default is parameter.empty or name in extras
        ]
        call = partial(method)  # through which `torch_modules` finds us, and so the model
        vars(call)["__signature__"] = signature.replace(parameters=named)
        return call

    def _inputs(self, **extras: Any) -> dict[str, Any]:
        offsets = {"positions": self.first_position}
        return {
            self.arguments[name]: value + offsets.get(name, 0)  # adding makes a mask int64
            for name, value in extras.items()
            if value is not None
        }

    @cached_property
    def _by_name(self) -> dict[str, bool]:
        """Outputs are read by name, so a model that is set to return tuples is asked not to."""
        own = inspect.signature(self.model.forward).parameters.get("return_dict")
        by_name = getattr(self.model.config, "return_dict", True)
        return {} if by_name and not (own and own.default is False) else {"return_dict": True}

    def _call(self, **inputs: Any) -> Any:
        inputs |= self._by_name
        outermost = self.model if self.wrapper is None else self.wrapper
        if self.below_head:
            output = outermost(**inputs, output_hidden_states=True)
            return (output.get("decoder_hidden_states") or output.hidden_states)[-1]
        return outermost(**inputs)

    def _uncached(self, **inputs: Any) -> Any:
        return self._call(**inputs, **{"use_cache": False} if self.cache_name else {})

    def _cached(self, state: Any, **inputs: Any) -> tuple[Any, Any]:
        output = self._call(**inputs, **{self.cache_name: state}, use_cache=True)
        if self.cache_name not in output:
            raise ValueError(
                f"{type(self.model).__name__} returned no `{self.cache_name}`, though it was given "
                "use_cache=True. BERT and its kin keep one only with is_decoder=True."
            )
        return output, output[self.cache_name]

    def _greedy(self, count: int, **inputs: Any) -> Any:
        # DataParallel and its like have no `generate`.
        writer = next(x for x in (*layers(self.wrapper), self.model) if hasattr(x, "generate"))
        with self._plain_generation():
            return writer.generate(**inputs, max_new_tokens=count)

    @contextmanager
    def _plain_generation(self) -> Iterator[None]:
        """Set aside the checkpoint's beams, penalties and forced tokens, which fill any gap."""
        own = self.model.generation_config
        self.model.generation_config = import_optional("transformers", "hf").GenerationConfig(
            **self.tokens
        )
        try:
            yield
        finally:
            self.model.generation_config = own


class OneStack(Calls):
    """An encoder or a decoder."""

    def forward(
        self, ids: Any, keep: Any = None, positions: Any = None, segments: Any = None
    ) -> Any:
        inputs = self._inputs(keep=keep, positions=positions, segments=segments)
        return self._uncached(input_ids=ids, **inputs)

    def step(self, ids: Any, state: Any, keep: Any = None, positions: Any = None) -> Any:
        return self._cached(state, input_ids=ids, **self._inputs(keep=keep, positions=positions))

    def generate(self, ids: Any, count: int, keep: Any = None) -> Any:
        return self._greedy(count, input_ids=ids, **self._inputs(keep=keep))[:, ids.shape[1] :]

    def loss(self, ids: Any, labels: Any, keep: Any = None) -> Any:
        return self._uncached(input_ids=ids, labels=labels, **self._inputs(keep=keep)).loss

    def auxiliary_loss(self, ids: Any) -> Any:
        return auxiliary_loss(self.model, self._uncached(input_ids=ids), self.wrapper)


class TwoStacks(Calls):
    """An encoder and a decoder."""

    @property
    def arguments(self) -> dict[str, str]:
        return {"source_keep": "attention_mask", "keep": "decoder_attention_mask"}

    def forward(self, source: Any, target: Any, source_keep: Any = None, keep: Any = None) -> Any:
        inputs = self._inputs(source_keep=source_keep, keep=keep)
        return self._uncached(input_ids=source, decoder_input_ids=target, **inputs)

    def encode(self, source: Any, source_keep: Any = None) -> Any:
        inputs = self._inputs(source_keep=source_keep) | self._by_name
        return self.model.get_encoder()(input_ids=source, **inputs)

    def step(self, source: Any, ids: Any, state: Any, source_keep: Any = None) -> Any:
        """The state holds the encoder's output, so that it runs once, as it does in `generate`."""
        encoded, cache = state or (self.encode(source, source_keep), None)
        inputs = self._inputs(source_keep=source_keep)
        output, cache = self._cached(
            cache, input_ids=None, encoder_outputs=encoded, decoder_input_ids=ids, **inputs
        )
        return output, (encoded, cache)

    def generate(self, source: Any, count: int, source_keep: Any = None) -> Any:
        return self._greedy(count, input_ids=source, **self._inputs(source_keep=source_keep))[:, 1:]

    def loss(self, source: Any, labels: Any, source_keep: Any = None) -> Any:
        inputs = self._inputs(source_keep=source_keep)
        return self._uncached(input_ids=source, labels=labels, **inputs).loss

    def auxiliary_loss(self, source: Any, target: Any, source_keep: Any = None) -> Any:
        """NLLB-MoE reports its terms only if it is given labels, so it is given some."""
        inputs = self._inputs(source_keep=source_keep)
        output = self._uncached(input_ids=source, decoder_input_ids=target, labels=target, **inputs)
        return auxiliary_loss(self.model, output, self.wrapper)
