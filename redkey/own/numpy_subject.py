"""A subject as an own claim sees it: NumPy in and out, and its facts as attributes."""

import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from inspect import Parameter, Signature
from itertools import islice
from numbers import Number
from typing import Any
from unittest import SkipTest

import numpy as np

from redkey_properties import frameworks
from redkey_properties.engine.registry import named
from redkey_properties.frameworks.modules import device_of
from redkey_properties.subjects.base import Function, Subject
from redkey_properties.subjects.batches import Batches
from redkey_properties.subjects.data import TOTAL_NAMES, Loss, Masker, NextTokenBatcher
from redkey_properties.subjects.learner import Learner
from redkey_properties.subjects.models import Encoder, EncoderDecoder, Model
from redkey_properties.subjects.port import Port
from redkey_spec.errors import UsageError

_MOST_ITEMS = 1000  # taken from a generator that a function returns, which may be endless
_FUNCTIONS = {*EncoderDecoder.CALLS, *Learner.CALLS}  # which a subject may lack
_ARRAYS = ("ids", "source", "target", "labels", "logits")  # arguments that may be given as lists


@dataclass
class Usage:
    """What one claim has done with its subject."""

    most_batches: int
    on_batch: Callable[[], None]
    looked_up: set[str] = field(default_factory=set)
    calls: int = 0
    raised: list[BaseException] = field(default_factory=list)  # by the subject, not by the claim

    @property
    def idle(self) -> bool:
        """It called nothing; and it read no fact, or looked for a function and gave up."""
        return not self.calls and (not self.looked_up or bool(self.looked_up & _FUNCTIONS))

    @contextmanager
    def call(self) -> Iterator[None]:
        self.calls += 1
        try:
            yield
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # or each would keep its activations
            self.raised.append(error)
            raise


class NumpySubject:
    def __init__(self, subject: Subject, usage: Usage) -> None:
        self._subject, self._usage, self.arrays = subject, usage, "numpy"
        self._latest_step: tuple[Any, Any] = None, None  # its state, and the `keep` so far

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For `isinstance`."""
        return type(self._subject)

    def __repr__(self) -> str:
        return f"<{type(self._subject).__name__} {self._subject.name!r}>"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        subject, value = self._subject, getattr(self._subject, name)
        self._usage.looked_up.add(name)
        if isinstance(subject, Batches) and name == "batches":
            return self._batches(subject)
        if isinstance(value, Subject):  # a learner's model, or a batcher's loss
            value = NumpySubject(value, self._usage)
        elif isinstance(subject, Port) and name == "load":
            value = self._load
        elif name in subject.extras:
            value = self._function(name)
        elif isinstance(subject, NextTokenBatcher) and name == "loss" and value:
            value = self.paired_loss.loss
        elif name == "parameters":
            value = _as_numpy(value)
        setattr(self, name, value)
        return value

    def _function(self, name: str) -> Function:
        function, given = getattr(self._subject, name), self._subject.CALLS[name].given
        device = device_of(function)
        parameters = [Parameter(each, Parameter.POSITIONAL_OR_KEYWORD) for each in given]
        signature = Signature([*parameters, Parameter("keywords", Parameter.VAR_KEYWORD)])

        def call(*arguments: Any, **keywords: Any) -> Any:
            bound = signature.bind(*arguments, **keywords)
            inputs = {key: bound.arguments[key] for key in given}
            inputs |= {key: np.asarray(inputs[key]) for key in inputs.keys() & _ARRAYS}
            offered = {key: item for key, item in bound.kwargs.items() if item is not None}
            implied = self._implied(name, inputs, offered)
            passed = self._keywords(name, offered, implied)
            if "state" not in inputs:
                return _as_result(self._call(function, device, inputs, passed))
            outputs, state = self._call(function, device, inputs, passed)
            self._latest_step = state, implied.get("keep")
            return _as_result(outputs), state

        return call

    def _call(
        self, function: Function, device: Any, given: dict[Any, Any], keywords: dict[str, Any]
    ) -> Any:
        def handed(key: Any, item: Any) -> Any:
            is_opaque = key == "state"
            return item if is_opaque else frameworks.hand_over(item, self._subject.arrays, device)

        arguments = [handed(key, item) for key, item in given.items()]
        keywords = {key: handed(key, item) for key, item in keywords.items()}
        mode = nullcontext() if self._subject.LEARNS else frameworks.no_gradients()
        with self._usage.call(), mode:
            returned = function(*arguments, **keywords)
            is_lazy = isinstance(returned, Iterator)
            return list(islice(returned, _MOST_ITEMS)) if is_lazy else returned

    def _implied(
        self, name: str, inputs: dict[str, Any], offered: dict[str, Any]
    ) -> dict[str, Any]:
        """The further arguments that go with these inputs, unless the claim gives others."""
        subject, source = self._subject, inputs.get("source")
        ids = inputs.get("ids", inputs.get("target", inputs.get("labels")))  # [B,T]
        implied = {}
        if source is not None:
            implied["source_keep"] = offered.get("source_keep", np.ones(source.shape, bool))
        if isinstance(subject, EncoderDecoder) and name not in ("forward", "step"):
            # Here `keep` is another name for `source_keep`.
            keep = offered.pop("keep", offered.pop("source_keep", implied["source_keep"]))
            offered["keep" if subject.accepts(name, "keep") else "source_keep"] = keep
            return dict.fromkeys(subject.CALLS[name].offered, keep)
        if isinstance(subject, Loss) and subject.total_name:
            for other_name in offered.keys() & TOTAL_NAMES:
                offered[subject.total_name] = offered.pop(other_name)
        if ids is None or ids.ndim != 2:
            return implied
        keep = np.ones(ids.shape, bool)
        if (state := inputs.get("state")) is not None and "keep" not in offered:
            latest, so_far = self._latest_step
            if state is not latest or so_far is None:
                return implied
            keep = np.hstack([so_far, keep])
        keep = np.asarray(offered.get("keep", keep))
        positions = np.maximum(keep.cumsum(axis=1) - 1, 0)[:, keep.shape[1] - ids.shape[1] :]
        zeros = np.zeros(ids.shape, np.int64)
        implied |= {"keep": keep, "positions": positions, "segments": zeros, "documents": zeros}
        if isinstance(subject, Masker):
            is_word = keep & ~np.isin(ids, list(subject.reserved_ids))
            implied["words"] = np.where(is_word, positions, -1)
            if subject.only_pairs:
                ends = ids == subject.sep_id
                implied["segments"] = (keep & (ends.cumsum(axis=1) > ends)).astype(np.int64)
        return implied | {"prefix": 0}

    def _keywords(
        self, name: str, offered: dict[str, Any], implied: dict[str, Any]
    ) -> dict[str, Any]:
        """What the function needs, and what the claim offers. An offer is never just dropped."""
        subject = self._subject
        keep = np.asarray(implied.get("keep", [[True]]))
        # Padding can't be understood without these, even if they have a default.
        wanted = {"keep": not keep.all(), "positions": not keep[:, 0].all()}
        keywords = {
            key: implied[key]
            for key, is_needed in subject.extras[name].items()
            if key in implied and (is_needed or wanted.get(key))
        }
        reads_pad_id = isinstance(subject, Encoder | Masker) and subject.pad_id is not None
        for key, item in offered.items():
            if key not in subject.CALLS[name].offered or subject.accepts(name, key):
                keywords[key] = np.asarray(item) if key in implied and np.ndim(item) else item
            elif not (key.endswith("keep") and (reads_pad_id or np.all(item))):
                raise SkipTest(named(name, key)(subject))
        return keywords

    def _load(self, folder: Any) -> Function:
        assert isinstance(self._subject, Port)
        loaded = self._call(self._subject.load, None, {"folder": str(folder)}, {})
        forward = loaded.forward if isinstance(loaded, Model) else loaded
        has_own_arrays = isinstance(loaded, Model) and loaded.arrays != "numpy"
        caller = NumpySubject(loaded, self._usage) if has_own_arrays else self
        device = device_of(forward)
        return lambda *given, **keywords: _as_result(
            caller._call(forward, device, dict(enumerate(given)), keywords)
        )

    def _batches(self, subject: Batches) -> Iterator[Any]:
        if isinstance(subject.batches, Iterator):
            raise SkipTest("Give the batches as a list or a loader: an iterator is read only once.")
        with self._usage.call():
            stream = subject.start()
        for index in range(self._usage.most_batches):
            self._usage.on_batch()
            with self._usage.call():
                drawn = subject.draw(stream)
            if not drawn and not index:
                raise UsageError("There is no batch.")
            if not drawn:
                return
            yield _as_numpy(drawn[0])


def _as_result(returned: Any) -> Any:
    """In the documented form, whichever of the accepted ones it came in."""
    if isinstance(returned, Mapping) and {"input_ids", "labels"} <= returned.keys():
        keys = ("input_ids", "labels", "decoder_input_ids")
        returned = tuple(returned[key] for key in keys if key in returned)
    return _as_numpy(frameworks.unwrap(returned))


def _as_numpy(value: Any) -> Any:
    """Tensors and lists of numbers become arrays. Tuples, dicts and ragged lists stay."""
    if isinstance(value, Mapping):
        return {key: _as_numpy(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return tuple(map(_as_numpy, value))
    if isinstance(value, list):
        items = list(map(_as_numpy, value))
        numeric = all(isinstance(item, Number | np.ndarray | np.generic) for item in items)
        return np.array(items) if numeric and len(set(map(np.shape, items))) == 1 else items
    is_array = hasattr(value, "__array__") and not isinstance(value, np.generic)
    return frameworks.to_numpy(value) if is_array else value
