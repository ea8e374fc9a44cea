"""Which prompts a server gets. Each costs a request, so there are few."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from hypothesis import strategies as st

from redkey_properties.engine.cases import Cases
from redkey_properties.engine.findings import Finding, Stop, inconclusive, passed, skipped
from redkey_properties.engine.properties import Property
from redkey_properties.engine.registry import holds
from redkey_properties.engine.search import Search
from redkey_properties.engine.trial import Trial
from redkey_properties.serving.caller import Case, ServerCaller
from redkey_properties.subjects.own_texts import spread
from redkey_properties.subjects.server import Server
from redkey_spec.claim import Claim
from redkey_spec.relations import Exact

_LONGEST_DRAWN = 90  # tokens
# If replies part at this share of their tokens, so many more cases tell a fault from near ties.
_OFTEN, _IF_PARTED = 0.08, 24
_REDRAWS = 4
# A model goes on with such a text in kind, in characters of several tokens.
_NOT_ASCII = "🙂 𠀀 é 語 🙂 𠀀 é 語 🙂 𠀀 é 語 🙂 𠀀 é"


class ServerCases(Cases[Case]):
    def __init__(
        self,
        trial: Trial[Server],
        through: Callable[[Trial[Server]], ServerCaller] = ServerCaller,
        weight: float = 0.4,
        shrinks: int = 8,
        unit: str = "replies",
        lacks: Callable[[ServerCaller], str] = lambda _: "",
    ) -> None:
        """`unit` is what the property counts as compared, and `lacks` why it is skipped."""
        self.trial, self.caller, self.weight, self.unit = trial, through(trial), weight, unit
        self.shrinks = shrinks
        if reason := lacks(self.caller):
            raise Stop(skipped(reason))

    def strategy(self) -> st.SearchStrategy[Case] | None:
        lengths, draws = st.integers(1, _LONGEST_DRAWN), st.integers(0, 2**16)
        return st.builds(Case, lengths, st.just(12), draws) if self.weight else None

    def draws(self) -> int:
        return self._usual_draws + _IF_PARTED

    def has_drawn_enough(self, drawn: int) -> bool:
        parted, tokens = self.caller.partings
        return bool(drawn >= self._usual_draws + _IF_PARTED * (parted > _OFTEN * tokens))

    @property
    def _usual_draws(self) -> int:
        return round(self.weight * self.trial.effort(0, 1, 20))

    def redrawn(self, case: Case, turn: int) -> Case:
        return replace(case, draw=case.draw + 1009 * turn)

    def affords(self, case: Case) -> bool:
        return case.length <= _LONGEST_DRAWN

    def smaller(self, case: Case) -> Iterator[Case]:
        if isinstance(text := case.text, str):
            halves = text[: len(text) // 2], text[len(text) // 2 :]
            yield from (replace(case, text=half) for half in halves if len(text) > 1)
        elif text is None and self.affords(case):
            yield from (replace(case, length=n) for n in (1, 4, 16) if n < case.length)

    def summary(self, tried: Sequence[Case], drawn: int) -> Finding:
        if not self.caller.compared:
            return inconclusive("No reply was of a kind that could be compared.")
        return passed(f"Held on {self.caller.compared:,} {self.unit}.")


def server_cases(**options: object) -> Callable[[Trial[Server]], ServerCases]:
    """For `given`. The options are those of `ServerCases`."""
    return partial(ServerCases, **options)  # type: ignore[arg-type]


def at_each_endpoint(caller: ServerCaller) -> list[Case]:
    return [
        Case(length, draw=length, is_chat=is_chat)
        for is_chat in caller.endpoints
        for length in ((6, 20, 40) if is_chat == caller.chats else (20,))
    ]


def not_ascii(caller: ServerCaller) -> list[Case]:
    return [Case(1, text=_NOT_ASCII)]


def own_texts(caller: ServerCaller) -> Iterable[Case]:
    """Their beginnings, which fit any context."""
    texts = spread(caller.subject.texts.singly, caller.trial.effort(2, 8, 100))
    room = min(caller.limit or 1000, 1000) // 2
    return (Case(1, text=text.encode()[:room].decode(errors="ignore")) for text in texts)


def holds_but_for_near_ties(claim: Claim, **hooks: Any) -> Callable[[Property], Property]:
    """As `holds`. A near tie can make two texts differ in any way, but not time and again."""

    def register(property: Property) -> Property:
        def unless(caller: ServerCaller, case: Case, failure: Finding) -> Finding | None:
            if not isinstance(failure.relation, Exact):
                return failure
            search = Search(property, caller.trial)
            redraws = (search.cases.redrawn(case, turn) for turn in range(1, 1 + _REDRAWS))
            return failure if any(map(search.failure, redraws)) else None

        return holds(claim, Server, unless=unless, **hooks)(property)

    return register
