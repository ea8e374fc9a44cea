"""`Batches` as a source. It is read once, and what is not declared is told from its start."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from typing import Any, Self

from redkey_properties.batches.batch import Batch
from redkey_properties.batches.columns import CHECK_THE_WINDOWS
from redkey_properties.batches.facts import facts_of
from redkey_properties.batches.reading import BatchReader
from redkey_properties.batches.records import Record
from redkey_properties.batches.tokenizer import Tokenizer
from redkey_properties.data.harness.source import BatchSource
from redkey_properties.engine.findings import Finding, Inapplicable, Stop, inconclusive, skipped
from redkey_properties.engine.trial import Trial
from redkey_properties.subjects.batches import OBJECTIVES, Batches
from redkey_spec.claim import Claim
from redkey_spec.claims import clm, mlm, stream
from redkey_spec.errors import UsageError
from redkey_spec.results import Verdict
from redkey_spec.tokens import FEWEST_ROWS

# Undeclared facts are inferred from so many tokens, or from more if those hold too few labels.
_HEAD, _LONGEST_HEAD = 50_000, 400_000
# By objective: the topics beside its own and `stream`.
_FURTHER_TOPICS = {"mlm": ["packed"], "clm": ["packed", "chat"], "preference": ["packed"]}
_ABOUT_IDS = clm.output, stream.advances, stream.varied, stream.start
_ONLY_IDS = f"There are only ids, and no labels. Check their loader too, as in {CHECK_THE_WINDOWS}."
_UNTOLD = (
    "The objective can't be told: the labels are neither the inputs, masked or shifted, nor "
    f"targets that end in one token. Declare objective= as one of {', '.join(OBJECTIVES)}."
)
_MAYBE_PAIRS = (
    "The objective can't be told: each prompt stands twice in its batch, but not once in each "
    'half. Declare objective="preference" if the rows are pairs, or else objective="clm".'
)
_NO_SIDES = (
    "Batches: single rows do not show which two are a pair. Give each row chosen_input_ids and "
    "rejected_input_ids, or check the loader's batches."
)


class Pipeline(BatchSource[Batches]):
    """Once `batches` is spent, the attributes say how much there was."""

    recorded = True

    def __init__(self, trial: Trial[Batches]) -> None:
        super().__init__(trial)
        subject = trial.subject
        tokenizer = None if subject.tokenizer is None else Tokenizer.of(subject.tokenizer)
        size = subject.vocab_size or (tokenizer.size if tokenizer else None)
        self.reader = BatchReader(trial, size)
        self._records = self.reader.records()
        self._head = telling = _head(self._records)
        if not self._head and not self.reader.broken:
            raise UsageError("Batches: there is no batch. An iterator can be read only once.")
        if _labelled(telling) < FEWEST_ROWS:  # sorting may put the rows that were cut short first
            telling = telling + [record for record in self.reader.glance if record.scored.any()]
        if self.reader.only_ids:
            subject = replace(subject, objective="clm", shifts=False)
        self.facts = facts_of(subject, tokenizer, telling, self.reader.loads_pairs)
        self._require_usable(telling)
        if self.reader.broken and not self.facts.objective:  # some claim must carry the failure
            self.facts = replace(self.facts, objective=OBJECTIVES[0])
        one_sided = self.facts.objective in ("clm", "mlm", "preference")
        self.sample = [self._batch(each) for each in telling if each.aligned or not one_sided]
        self.rows = self.tokens = 0
        self.has_labels = False
        self.broken_by_a_batch: set[Claim] = set()

    def batches(self) -> Iterator[Batch]:
        for record in chain(self._head, self._records):
            self._require_usable([record])
            self.rows += len(record.inputs)
            self.tokens += record.token_count
            self.has_labels = self.has_labels or bool(record.scored.any())
            yield self._batch(record)

    def _batch(self, record: Record) -> Batch:
        return Batch(
            record.as_marked() if self.facts.objective == "preference" else record, self.facts
        )

    def _require_usable(self, records: list[Record]) -> None:
        if self.facts.objective != "preference":
            if self.reader.no_labels:
                raise self.reader.no_labels
        elif any(each.whereabouts.gathered and not each.whereabouts.pairs for each in records):
            raise UsageError(_NO_SIDES)

    def call(self, case: Any) -> Any:
        """A case is the batch itself."""
        return case

    @property
    def held_on(self) -> str:
        return f"Held on {self.tokens:,} tokens in {self.rows:,} rows."

    def why_skipped(self, claim: Claim) -> str:
        """Empty if the claim is about such batches."""
        objective = self.facts.objective
        if self.reader.only_ids and claim not in _ABOUT_IDS:
            return _ONLY_IDS
        if claim.topic in (objective, "stream", *_FURTHER_TOPICS.get(objective or "", ())):
            return ""
        if objective is None:
            return "The objective is not known."
        other = Inapplicable(f'These batches are for objective="{objective}".')
        return other if self._head else "No batch could be read."

    def for_trial(self, trial: Trial[Batches]) -> Self:
        """After the reading. It ends the trial if the batches can't decide its claim."""
        if reason := self.why_skipped(trial.claim):
            raise Stop(skipped(reason))
        pipeline = copy.copy(self)
        pipeline.trial = trial
        if finding := self.reader.broken or pipeline._doubt():
            raise Stop(pipeline.last_word(finding))
        return pipeline

    def _doubt(self) -> Finding | None:
        """Only the labels tell what the text was."""
        trial, claim = self.trial, self.trial.claim
        if trial.known_to_fail(mlm.labels) and claim is not mlm.independent:
            return inconclusive("With wrong labels, the original text is not known.")
        if trial.known_to_fail(clm.shift) and clm.shift in self.broken_by_a_batch:
            return inconclusive("With a wrong shift, it is not known which token a label is for.")
        about_labels = claim.topic in ("clm", "seq2seq") and not is_about_form(claim)
        return inconclusive("No label is scored.") if about_labels and not self.has_labels else None

    def last_word(self, finding: Finding) -> Finding:
        """What was inferred, and how much was read."""
        facts, claim, reader = self.facts, self.trial.claim, self.reader
        guessed = ", ".join(f"{name}={value}" for name, value in facts.guessed.items())
        if facts.objective is None:
            finding = (
                inconclusive(_MAYBE_PAIRS if facts.maybe_pairs else _UNTOLD)
                if finding.verdict.held
                else finding
            )
        elif guessed and finding.verdict.broken:
            finding = finding.plus(note=f"Inferred: {guessed}. If one is wrong, declare it.")
        elif guessed and (is_about_form(claim) or claim is stream.scored):  # a pass shows this one
            duty = " So the loss must not shift the labels." if facts.guessed.get("shifts") else ""
            finding = finding.adding(f"Inferred: {guessed}.{duty}")
        if finding.verdict is Verdict.SKIPPED or reader.broken:
            return finding
        return replace(finding, coverage=f"{reader.coverage} {_ONLY_IDS * reader.only_ids}".strip())


def is_about_form(claim: Claim) -> bool:
    return claim.id.endswith(".output")


def _head(records: Iterator[Record]) -> list[Record]:
    head, tokens, labelled = [], 0, 0
    for record in records:
        head.append(record)
        tokens, labelled = tokens + record.inputs.size, labelled + _labelled([record])
        if tokens >= (_HEAD if labelled >= FEWEST_ROWS else _LONGEST_HEAD):
            break
    return head


def _labelled(records: list[Record]) -> int:
    return sum(int(record.scored.any(axis=1).sum()) for record in records)
