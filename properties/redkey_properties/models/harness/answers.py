"""What a model has answered, so that no claim asks it the same question again."""

from collections import OrderedDict
from collections.abc import Hashable

import numpy as np

from redkey_properties.engine.trial import Trial
from redkey_properties.subjects.models import Model
from redkey_spec.inputs import Floats, ModelInputs

_ROOM = 2**29  # bytes: the logits of the longest row that is tried, and as much again
_SLIGHT = 2**20  # bytes; a larger answer is kept only if other claims are known to ask for it


class Answers:
    """A memo would hide a model that drifts, so it is read only once `trusted`."""

    def __init__(self) -> None:
        self.trusted = False  # the claims of determinism have held, to the last bit
        self._outputs: OrderedDict[Hashable, Floats] = OrderedDict()  # the latest used is last
        self._common: set[bytes] = set()
        self._size = 0

    def expect_again(self, inputs: ModelInputs) -> None:
        """These are a case's own inputs, from which every claim starts."""
        self._common.add(_tokens(inputs))

    def recall(self, question: Hashable) -> Floats | None:
        if question not in self._outputs:
            return None
        self._outputs.move_to_end(question)
        return self._outputs[question]

    def remember(self, question: Hashable, inputs: ModelInputs, outputs: Floats) -> None:
        worthwhile = outputs.nbytes <= _SLIGHT or _tokens(inputs) in self._common
        if worthwhile and question not in self._outputs:
            self._outputs[question] = outputs
            self._size += outputs.nbytes
        while self._size > _ROOM:
            self._size -= self._outputs.popitem(last=False)[1].nbytes

    def clear(self) -> None:
        self._outputs, self._common, self._size = OrderedDict(), set(), 0


def answers_of(trial: Trial[Model]) -> Answers:
    answers = Answers()
    trial.cleanup.callback(answers.clear)
    return answers


def as_question(function: str, inputs: ModelInputs, arguments: dict[str, object]) -> Hashable:
    """Equal for two calls that pass the same values."""
    values = (a.tobytes() if isinstance(a, np.ndarray) else a for a in arguments.values())
    return function, inputs.ids.shape, _tokens(inputs), inputs.keep.tobytes(), *arguments, *values


def _tokens(inputs: ModelInputs) -> bytes:
    return inputs.ids.tobytes() + inputs.source.tobytes()
