"""A subject as an own claim sees it: NumPy in and out, whatever its framework."""

import traceback
from collections import UserDict
from collections.abc import Callable, Iterator, Mapping
from copy import copy
from dataclasses import dataclass, field, fields
from functools import wraps
from inspect import Parameter, Signature
from itertools import islice
from numbers import Number
from typing import Any
from unittest import SkipTest

import numpy as np

from redkey_properties import frameworks
from redkey_properties.engine.registry import named
from redkey_properties.engine.trial import S, Trial
from redkey_properties.frameworks.modules import device_of
from redkey_properties.subjects.base import Function, Subject
from redkey_properties.subjects.batches import Batches
from redkey_properties.subjects.data import TOTAL_NAMES, Loss, Masker, NextTokenBatcher
from redkey_properties.subjects.models import Encoder, EncoderDecoder, Model, Pooled
from redkey_spec.errors import UsageError

_MOST_ITEMS = 1000  # taken from a generator that a function returns, which may be endless
# By profile. A pipeline may never end, and a claim that loops over its batches must.
_MOST_BATCHES = (1_000, 20_000, 1_000_000)
_ARRAYS = ("ids", "source", "target", "labels", "logits")  # arguments that may be given as lists


@dataclass
class Usage:
    """What one claim has done with its subject."""

    on_batch: Callable[[], None]
    calls: int = 0
    raised: list[BaseException] = field(default_factory=list)  # by the subject, not by the claim

    def call(self, function: Function, *arguments: Any) -> Any:
        self.calls += 1
        try:
            return function(*arguments)
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # or each would keep its activations
            self.raised.append(error)
            raise


def numpy_subject(trial: Trial[S], usage: Usage) -> S:
    """A copy of the trial's subject, with each function wrapped."""
    subject, wrappers = trial.subject, _Wrappers(trial, usage)
    changes: dict[str, Any] = {"arrays": "numpy"}
    for name, value in ((each.name, getattr(subject, each.name)) for each in fields(subject)):
        if isinstance(value, Subject):  # a learner's model, a batcher's loss, or an original
            changes[name] = numpy_subject(trial.for_subject(value), usage)
        elif name in subject.extras:
            changes[name] = wrappers.load if name == "load" else wrappers.function(name)
    if isinstance(subject, Batches):
        changes["batches"] = _NumpyBatches(trial.for_subject(subject), usage)
    if isinstance(subject, NextTokenBatcher) and (loss := subject.paired_loss):
        changes.setdefault("loss", numpy_subject(trial.for_subject(loss), usage).loss)
    if isinstance(subject, Model) and subject.parameters is not None:
        changes["parameters"] = _NumpyParameters(subject.parameters)
    seen = copy(subject)  # `replace` would refuse facts that need another framework's arrays
    vars(seen).update(changes)
    return seen


@dataclass(frozen=True)
class _NumpyBatches:
    trial: Trial[Batches]
    usage: Usage

    def __iter__(self) -> Iterator[Any]:
        subject = self.trial.subject
        if isinstance(subject.batches, Iterator):
            raise SkipTest("Give the batches as a list or a loader: an iterator is read only once.")
        stream = self.usage.call(subject.start)
        for index in range(self.trial.effort(*_MOST_BATCHES)):
            self.usage.on_batch()
            drawn = self.usage.call(subject.draw, stream)
            if not drawn and not index:
                raise UsageError("There is no batch.")
            if not drawn:
                return
            yield _as_numpy(drawn[0])


class _NumpyParameters(UserDict[str, Any]):
    """Each is converted when it is read, as a copy of them all may not fit in memory."""

    def __getitem__(self, name: str) -> Any:
        return _as_numpy(self.data[name])


class _Wrappers:
    def __init__(self, trial: Trial[Any], usage: Usage) -> None:
        self._trial, self._subject, self._usage = trial, trial.subject, usage
        self._latest_step: tuple[Any, Any] = None, None  # its state, and the `keep` so far

    def function(self, name: str) -> Function:
        function, given = getattr(self._subject, name), self._subject.CALLS[name].given
        parameters = [Parameter(each, Parameter.POSITIONAL_OR_KEYWORD) for each in given]
        signature = Signature([*parameters, Parameter("keywords", Parameter.VAR_KEYWORD)])

        @wraps(function, updated=())
        def call(*arguments: Any, **keywords: Any) -> Any:
            bound = signature.bind(*arguments, **keywords)
            inputs = {key: bound.arguments[key] for key in given}
            inputs |= {key: np.asarray(inputs[key]) for key in inputs.keys() & _ARRAYS}
            offered = {key: item for key, item in bound.kwargs.items() if item is not None}
            implied = self._implied(name, inputs, offered)
            passed = self._keywords(name, offered, implied)
            if "state" not in inputs:
                return _as_result(self._call(name, inputs, passed))
            outputs, state = self._call(name, inputs, passed)
            self._latest_step = state, implied.get("keep")
            return _as_result(outputs), state

        return call

    def load(self, folder: Any) -> Function:
        loaded = self._call("load", {"folder": str(folder)}, {})
        forward = loaded.forward if isinstance(loaded, Model) else loaded
        has_own_arrays = isinstance(loaded, Model) and loaded.arrays != "numpy"
        trial = self._trial.for_subject(loaded) if has_own_arrays else self._trial
        device = device_of(forward)

        def call(*given: Any, **keywords: Any) -> Any:
            return _as_result(self._usage.call(trial.prepared(forward, device, given, keywords)))

        return call

    def _call(self, name: str, inputs: dict[str, Any], keywords: dict[str, Any]) -> Any:
        given = dict(inputs)
        state = [given.pop("state")] if "state" in given else []  # the last, and left as it is

        def whole(*arguments: Any, **named: Any) -> Any:
            returned = getattr(self._subject, name)(*arguments, *state, **named)
            is_lazy = isinstance(returned, Iterator)
            return list(islice(returned, _MOST_ITEMS)) if is_lazy else returned

        device = self._trial.devices[name]
        return self._usage.call(self._trial.prepared(whole, device, given.values(), keywords))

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
        reads_pad_id = isinstance(subject, Encoder | Pooled | Masker) and subject.pad_id is not None
        for key, item in offered.items():
            if key not in subject.CALLS[name].offered or subject.accepts(name, key):
                keywords[key] = np.asarray(item) if key in implied and np.ndim(item) else item
            elif not (key.endswith("keep") and (reads_pad_id or np.all(item))):
                raise SkipTest(named(name, key)(subject))
        return keywords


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
