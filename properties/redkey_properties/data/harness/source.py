"""What a property is handed, whether its batches are a collator's or a pipeline's."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from redkey_properties.batches.facts import Facts
from redkey_properties.engine.cases import Caller, Describer, Index
from redkey_properties.engine.findings import Finding
from redkey_properties.engine.trial import Trial
from redkey_properties.subjects.base import Subject
from redkey_spec.evidence import Evidence
from redkey_spec.relations import Relation

S = TypeVar("S", bound=Subject, covariant=True)
T = TypeVar("T")


class BatchSource(Caller[S], ABC):
    recorded = False  # whether its text is known only by what the batches hold
    facts: Facts
    sample: Sequence[Any]  # what the planned calls gave, or a pipeline's first batches

    def __init__(self, trial: Trial[S]) -> None:
        super().__init__(trial)
        self.measured: dict[object, Any] = {}

    @abstractmethod
    def call(self, case: Any) -> Any:
        """The batch, or the single example, that the subject made."""

    def once(self, measure: Callable[[Any], T]) -> T:
        """`measure(source)`, which is kept."""
        if measure not in self.measured:
            self.measured[measure] = measure(self)
        kept: T = self.measured[measure]
        return kept

    def last_word(self, finding: Finding) -> Finding:
        return finding

    def describer(self, case: Any) -> Describer:
        return case if isinstance(case, Describer) else Describer()

    def place(self, case: Any, relation: Relation, at: Index) -> str:
        return self.describer(case).place(case, relation, at)

    def show(self, case: Any, relation: Relation, at: Index) -> Sequence[Evidence]:
        return self.describer(case).show(case, relation, at)
