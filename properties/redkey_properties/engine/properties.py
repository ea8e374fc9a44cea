"""How a property is written: one function that shows its inputs, its call and its rule.

    @holds(causal.no_future, Decoder, EncoderDecoder)
    @given(model_cases(shortest=2), examples=[every_cut])
    def no_future(model, case):
        inputs, others = model.draw(case)
        for cut in model.cuts(case):
            yield causal.no_future(inputs, others, cut)

It yields relations rather than asserting them, so that a judge can ask for them again on other
tokens, and so that only a judge can fail the claim.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from redkey_properties.engine.cases import Cases
from redkey_properties.engine.findings import Finding
from redkey_properties.engine.trial import Trial
from redkey_spec.relations import Relation

Body = Callable[[Any, Any], Iterable[Relation]]  # of a caller and a case
Examples = Callable[[Any], Iterable[Any]]  # of a caller


def one_case(caller: Any) -> list[None]:
    """The examples of a property that has nothing to vary."""
    return [None]


@dataclass(frozen=True)
class Property:
    body: Body
    cases: Callable[[Trial[Any]], Cases[Any]] = Cases
    examples: Sequence[Examples] = (one_case,)
    # Of a caller, a case and its failure: nothing or a doubt if that is excused, or else it.
    unless: Callable[[Any, Any, Finding], Finding | None] = lambda _, case, failure: failure
    # Of the smallest failure: it with its cause, or the variant that explains it.
    if_broken: Callable[[Any, Any, Finding], Finding] = lambda _, case, failure: failure
    # Of a caller and a pass: it with more to say, a variant, or a doubt.
    if_held: Callable[[Any, Finding], Finding] = lambda _, held: held
    # Of a trial: ways to mend the adapter. A failure is a slip if, with one of them, `proof` holds.
    # There must be none for a subject that answers ordinary calls well.
    mends: Callable[[Trial[Any]], Iterable[Any]] = lambda _: ()
    proof: "Property | None" = None  # by default, this property itself


def given(
    cases: Callable[[Trial[Any]], Cases[Any]], examples: Sequence[Examples] = ()
) -> Callable[[Body], Property]:
    """As Hypothesis's `given` and `example`, for inputs that depend on the subject."""
    return lambda body: Property(body, cases, examples)
