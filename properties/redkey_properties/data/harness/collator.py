"""Code that makes examples, as a source: a large planned sample, and any further call."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np
from hypothesis import strategies as st

from redkey_properties.batches.facts import Facts
from redkey_properties.batches.records import as_ids
from redkey_properties.data.harness.lengths import RowLengths
from redkey_properties.data.harness.source import BatchSource
from redkey_properties.engine.cases import Describer
from redkey_properties.engine.findings import Stop
from redkey_properties.engine.trial import Trial
from redkey_properties.subjects.base import TokenSubject
from redkey_spec.inputs import Ids

S = TypeVar("S", bound=TokenSubject, covariant=True)

_EXTREME = 0.1  # the share of a text that is the two lowest and two highest ids
_SHORT = 16  # tokens, below which an exception may be due to the length
_ALPHABETS = {"two": 2, "one": 1}


class DataCase(NamedTuple):
    """One call. The subject is random, so what it returned is kept, and a `turn` is a new call."""

    shape: Any  # such as its lengths
    turn: int = 0  # negative in the planned sample
    tokens: str = "any"  # or "counting" up from the lowest id, or only "two" ids, or "one"


@dataclass(eq=False)
class Exchange:
    given: Any
    returned: Any  # in arrays, as far as it is any
    view: Any = None  # of both, once the form is known to be right


class Collator(BatchSource[S]):
    """A case's shape is the length of one text, unless a subclass has shapes of its own."""

    OBJECTIVE: ClassVar[str | None] = None  # of `Batches` that hold such batches
    DRAWN_TOKENS: ClassVar[Sequence[str]] = ("any", *_ALPHABETS)

    def __init__(self, trial: Trial[S]) -> None:
        super().__init__(trial)
        self.facts = Facts.declared_by(self.subject, self.OBJECTIVE)
        self.spoilt: set[DataCase] = set()  # by a known failure

    @abstractmethod
    def planned_shapes(self) -> Sequence[Any]:
        """Those of the sample, the small ones first."""

    @abstractmethod
    def send(self, case: DataCase) -> Exchange: ...

    @abstractmethod
    def view(self, given: Any, returned: Any) -> Any:
        """It requires the rule of the topic's `output` claim."""

    @cached_property
    def lengths(self) -> RowLengths:
        return RowLengths(self.trial)

    def drawn_shapes(self) -> st.SearchStrategy[Any]:
        return self.lengths.drawn()

    def smaller_shapes(self, shape: Any) -> Iterable[Any]:
        return self.lengths.shorter(shape)

    def tokens_in(self, shape: Any) -> int:
        return int(shape)

    def size(self, view: Any) -> tuple[int, int]:
        """Its rows, and their length."""
        return 1, len(view.text)

    def conditions(self, view: Any) -> set[str]:
        """What it has that others lack. Each reads on from "with", such as "left padding"."""
        return set()

    def require_a_usable_sample(self) -> None:
        """It ends the trial if a known failure leaves nothing to try its claim on."""

    @cached_property
    def planned(self) -> Mapping[DataCase, Exchange]:
        """Taken once, for all claims."""
        return self.trial.cached(_take_sample, type(self))

    @cached_property
    def sample(self) -> list[Any]:  # type: ignore[override]
        return [self.call(case) for case in self.planned]

    @cached_property
    def _exchanges(self) -> dict[DataCase, Exchange]:
        return dict(self.planned)

    def exchange(self, case: DataCase) -> Exchange:
        if case not in self._exchanges:
            self._exchanges[case] = self.send(case)
        return self._exchanges[case]

    def call(self, case: DataCase) -> Any:
        return self.viewed(self.exchange(case))

    def call_anew(self, shape: Any) -> Any:
        """Nothing is kept of it."""
        return self.viewed(self.send(DataCase(shape)))

    def viewed(self, exchange: Exchange) -> Any:
        if exchange.view is None:
            exchange.view = self.view(exchange.given, exchange.returned)
        return exchange.view

    def describer(self, case: Any) -> Describer:
        return super().describer(self.exchange(case).view if isinstance(case, DataCase) else case)

    def text(self, length: int, tokens: str = "any") -> Ids:
        """Ordinary tokens. The outermost ids, which code mistakes for special, are common."""
        vocabulary, rng = self.trial.ordinary_ids, self.trial.rng
        if tokens == "counting":
            return vocabulary.take(np.arange(length), mode="wrap")
        if tokens in _ALPHABETS:
            return rng.choice(self.text(_ALPHABETS[tokens]), length)
        ranks = rng.integers(len(vocabulary), size=length)
        extreme = rng.random(length) < _EXTREME
        ranks[extreme] = ranks[extreme] % 4 - 2
        return vocabulary[ranks]

    def unique_text(self, length: int, tokens: str) -> Ids:
        if tokens == "counting":
            return self.text(length, tokens)
        return self.trial.rng.choice(self.trial.ordinary_ids, length, replace=False)


def _take_sample(trial: Trial[Any], kind: type[Collator[Any]]) -> dict[DataCase, Exchange]:
    """It ends with the first call whose output is malformed."""
    collator, sample = kind(trial), {}
    for turn, shape in enumerate(collator.planned_shapes()):
        case = DataCase(shape, -1 - turn)
        sample[case] = collator.send(case)
        try:
            collator.viewed(sample[case])
        except Stop:
            break
    return sample


def in_arrays(returned: Any, parts: int = 2) -> Any:
    """The items of a tuple, or so many of the columns that transformers names."""
    if isinstance(returned, Mapping) and {"input_ids", "labels"} <= returned.keys():
        keys = ("input_ids", "labels", "decoder_input_ids")[:parts]
        returned = [returned[key] for key in keys if key in returned]
    return list(map(as_ids, returned)) if isinstance(returned, tuple | list) else returned


@contextmanager
def advice_on_error(length: int, further: str = "") -> Iterator[None]:
    """Around a call with a row of this length: say what to declare, if it is not valid input."""
    try:
        yield
    except Stop as stop:
        short = "If it takes no rows so short, declare min_length." if length < _SHORT else ""
        raise Stop(stop.finding.plus(note=short).plus(note=further)) from None
