"""Which cases a model gets: planned edge cases, others for Hypothesis to draw, and smaller ones."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import cycle, islice
from math import ceil, inf
from typing import Any, Literal

from hypothesis import strategies as st

from redkey_properties.engine.cases import Cases
from redkey_properties.engine.findings import Finding, inconclusive, passed
from redkey_properties.engine.trial import Trial
from redkey_properties.models.harness import smaller
from redkey_properties.models.harness.caller import ModelCaller
from redkey_properties.models.harness.case import ModelCase
from redkey_properties.subjects.models import Model
from redkey_spec.claims import batch, padding

When = Literal["never", "also", "always"]  # where the model takes it

# Shorter rows can show a fault, but too little for a pass, if a known failure leaves no others.
FEWEST_TOKENS = 4
# The parts of a claim's budget. Most faults show on short rows, which are also the cheapest.
_SHORT, _LONGEST, _LONG, _DRAWN = 0.4, 0.25, 1 / 3, 0.3
# The least that Hypothesis draws for an ordinary claim, by profile. Large models are slow to call.
_FEWEST_DRAWN, _FEWEST_DRAWN_IF_LARGE = (2, 4, 40), (1, 2, 40)
_SHRINKING = 2000, 5000, 100_000  # what the search for the smallest failure may cost, by profile
_MAJOR = 1.5  # a greater weight marks a claim that real code often breaks


@dataclass(repr=False)  # Hypothesis would spell out the subject, weights and all
class ModelCases(Cases[ModelCase]):
    """Whatever a claim that this one consults has found broken is left out."""

    keeps_clear = True

    trial: Trial[Model]
    through: Callable[[Trial[Model]], ModelCaller] = ModelCaller
    shortest: int | Callable[[Any], int] = 1
    longest: Callable[[Any], int] = lambda model: model.subject.max_length
    min_rows: int = 1
    max_rows: Callable[[Any], int] = lambda model: 256
    padded: When = "never"
    prefixed: When = "never"
    packed: When = "never"
    weight: float = 1  # in shares of the budget
    # Whether the longest row is tried whatever it costs: on any model, or on a small one.
    to_the_limit: Literal["never", "if small", "always"] = "never"
    of_the_weights: bool = False  # whether a narrow copy can't stand in for a long row
    across_edges: bool = False  # whether a pass needs a row past each declared edge

    def __post_init__(self) -> None:
        model = self.caller = self.through(self.trial)
        self.first = self.shortest(model) if callable(self.shortest) else self.shortest
        self.last = min(self.longest(model), model.subject.max_length)
        self.most_rows = 1 if self.trial.has_failed(batch.independent) else self.max_rows(model)
        self.most_rows = max(self.most_rows, self.min_rows)
        self.allowance = self.weight * model.budget.share
        self.avoided: dict[str, None] = {}  # the known failures that ruled a case out, in order
        self._spent_on_planned, self._spending_limit, self._allows_any = 0.0, inf, True

    @cached_property
    def paddings(self) -> tuple[str, ...]:
        if self.padded == "always":
            return tuple(self.caller.paddings)
        plain = self.padded == "never" or self.trial.is_broken(padding.finite)
        return ("none",) if plain else ("none", *self.caller.paddings)

    def allows(self, case: ModelCase) -> bool:
        model = self.caller
        pads_source = model.has_source and model.accepts("source_keep")
        fits = (
            self.first <= case.length <= self.last
            and model.has_source <= case.source <= model.subject.max_length * model.has_source
            and self.min_rows <= case.rows <= self.most_rows
            and case.rows * max(case.length, case.source) <= model.budget.tokens
            and case.start + case.length <= model.subject.max_length
            and case.padding in self.paddings
            and (case.padding == "none" or (case.source if pads_source else case.length) > 1)
            and (case.prefix > 0) in self._choices(self.prefixed, "prefix")
            and (not case.prefix or case.padding in self._paddings_of_a_prefix)
            and (case.padding == "none" or case.prefix < case.length)
            and (case.documents > 1) in self._choices(self.packed, "documents")
            and max(case.prefix, case.documents) <= case.length
        )
        avoided = self.trial.avoided.items() if fits else ()
        known = [claim.id for claim, smallest in avoided if case.may_trigger(smallest)]
        self.avoided |= dict.fromkeys(known[:1])
        return fits and not known

    def planned(self, examples: Sequence[ModelCase]) -> Iterator[ModelCase]:
        model, tried = self.caller, set[ModelCase]()
        # However slow the model, a major claim is tried on two kinds of padding.
        paths = min(len(self.paddings), 2 if self.weight > _MAJOR else 1)
        longest = self.to_the_limit == "always" or (self.to_the_limit == "if small" and model.small)
        # A gross fault is cheapest to find, and to shrink, on two tokens.
        tiny = [case for case in examples if case.rows * (case.length - model.first_free) <= 2]
        if model.budget.is_light:
            yield from islice(filter(self.allows, self._short()), paths)
            yield from islice(self._at_the_limit(), self.of_the_weights)
            return
        each_kind = max(
            len({(p.padding == "none", p.prefix, p.documents) for p in self._paths[:4]}), 2
        )
        for cases, part, at_least in (
            (tiny, 0, len(tiny)),
            (self._short(), _SHORT, self.trial.effort(paths, each_kind, each_kind)),
            (sorted(examples, key=model.cost), 0, len(examples)),
            (self._long(), _LONG, 0),
            (self._at_the_limit(), _LONGEST, int(longest)),
            (self._across_the_edges(), 0, 1),
        ):
            limit, due = model.spent + part * self.allowance, len(tried) + at_least
            for case in cases:
                affordable = model.spent + 2 * model.cost(case) <= limit  # a test takes two calls
                if (affordable or len(tried) < due) and case not in tried and self.allows(case):
                    yield case
                    if self.allows(case):  # or else memory ran out, and another is due
                        tried.add(case)
        self._spent_on_planned, self._allows_any = model.spent, bool(tried)

    def strategy(self) -> st.SearchStrategy[ModelCase] | None:
        """Short cases of any shape. A large model's are smaller, so that it can afford some.

        Hypothesis favours the first of any choice, so that is what the plan has least of.
        """
        model = self.caller
        if model.budget.is_light or (self.avoided and not self._allows_any):
            return None
        longest, rows = (24, 7) if model.small else self.trial.effort((8, 2), (12, 3), (24, 7))

        cases = weakref.proxy(self)  # Hypothesis caches strategies, and a model must be freed
        last = min(self.first + longest - 1, self.last, model.budget.longest)
        shapes = st.builds(
            lambda path, **sizes: cases._drawn(path, **sizes),
            st.sampled_from(self._paths),
            length=st.integers(self.first, max(last, self.first)),
            rows=st.sampled_from(range(rows, 0, -1)),
            source=st.integers(1, min(longest, model.budget.longest)),
            layout=st.integers(0, 2**16),
        )
        alphabets = st.sampled_from([3, 0, 2, 0])  # a few tokens make runs, and equal rows
        return st.builds(replace, shapes, alphabet=alphabets).filter(
            lambda case: cases.allows(case)
        )

    def _drawn(
        self, path: ModelCase, length: int, rows: int, source: int, layout: int
    ) -> ModelCase:
        case = self._sized(path, length, rows, layout)
        is_free = self.caller.has_source and not self.caller.few_shapes
        return replace(case, source=source) if is_free else case

    def draws(self) -> int:
        return max(self._fewest_drawn, int(_DRAWN * self.allowance / self.caller.budget.cost(1, 1)))

    def has_drawn_enough(self, drawn: int) -> bool:
        spent = self.caller.spent - self._spent_on_planned
        return drawn >= self._fewest_drawn and spent >= _DRAWN * self.allowance

    def failed_on(self, case: ModelCase) -> None:
        model = self.caller
        self._spending_limit = model.spent + self.trial.effort(*_SHRINKING) + 4 * model.cost(case)

    def affords(self, case: ModelCase) -> bool:
        return bool(self.caller.spent + 2 * self.caller.cost(case) <= self._spending_limit)

    def redrawn(self, case: ModelCase, turn: int) -> ModelCase:
        return case.redrawn(turn)

    def smaller(self, case: ModelCase) -> Iterator[ModelCase]:
        return smaller.shapes(self.caller, case)

    def simpler(self, case: ModelCase) -> Iterator[ModelCase]:
        return smaller.tokens(self.caller, case)

    def neighbours(self, case: ModelCase) -> Iterator[tuple[str, list[ModelCase]]]:
        return smaller.neighbours(self.caller, case)

    def summary(self, tried: Sequence[ModelCase], drawn: int) -> Finding:
        model, known = self.caller, " and ".join(self.avoided)
        lengths, limit = [case.length for case in tried], model.subject.max_length
        too_many = model.budget.too_many
        if known and max(lengths, default=0) < FEWEST_TOKENS:
            return inconclusive(f"It rests on {known}, which failed.")
        if not tried and model.budget.is_light:
            return passed("")
        if not tried:
            return inconclusive(
                f"Rows of {model.budget.longest:,} tokens are too short to try this."
            )
        span = " to ".join(dict.fromkeys(f"{length:,}" for length in (min(lengths), max(lengths))))
        words = [f"Held on {len(tried)} input{'s' * (len(tried) > 1)} of {span} tokens"]
        if max(lengths) < limit:
            words[0] += f" (of {limit:,})"
        if (rows := max(case.rows for case in tried)) > 1:
            words.append(f"in batches of up to {rows}")
        if sides := sorted({case.padding for case in tried} - {"none"}):
            words.append(f"with {'/'.join(sides)} padding")
        left_out = f" Inputs that may break {known} were left out." if known else ""
        held = f"{', '.join(words)}.{f' Hypothesis drew {drawn} of them.' * bool(drawn)}{left_out}"
        must_cross = self.across_edges and not known and not model.budget.is_light
        edges = model.subject.all_edges if must_cross else ()
        reached = max(max(case.length, case.source) for case in tried)
        if beyond := [edge for edge in edges if edge >= reached]:
            short = f"Rows had at most {reached:,} tokens, and the model changes at {beyond[0]:,}."
            advice = (
                "Memory ran out."
                if too_many
                else "A GPU, or `--profile thorough`, reaches further."
            )
            return replace(inconclusive(f"{short} {advice} {held}"), coverage=short)
        if too_many:
            held += f" Memory ran out on {too_many:,} tokens."
            return replace(passed(held), coverage="Memory ran out, so calls were made smaller.")
        return passed(held)

    def _choices(self, when: When, argument: str) -> set[bool]:
        return {when == "always", when != "never" and self.caller.takes(argument)}

    @property
    def _paddings_of_a_prefix(self) -> tuple[str, ...]:
        """Whether a prefix counts the padding on its left is a convention, which matters unless the
        claim is about that padding.
        """
        return self.paddings if self.padded == "always" else ("none", "right")

    @cached_property
    def _fewest_drawn(self) -> int:
        by_profile = _FEWEST_DRAWN if self.caller.small else _FEWEST_DRAWN_IF_LARGE
        return ceil(self.trial.effort(*by_profile) * min(self.weight, 1))

    @cached_property
    def _paths(self) -> list[ModelCase]:
        """One case for each way through the model's code, the most different first."""
        every = smaller.optional_arguments(self.caller)
        prefixes = self._choices(self.prefixed, "prefix")
        packings = self._choices(self.packed, "documents")
        paths = [ModelCase(0, padding=side) for side in self.paddings]
        paths += [replace(path, optional=every) for path in paths]
        paths += [replace(paths[0], optional=(name,)) for name in every]
        plain = paths if False in prefixes and False in packings else []
        suited = [path for path in paths if path.padding in self._paddings_of_a_prefix][:3]
        prefixed = [replace(path, prefix=1) for path in suited if True in prefixes]
        packed = [replace(path, documents=2) for path in paths[:6] if True in packings]
        firsts = [*plain[:2], *prefixed[:1], *packed[:1]]
        return list(dict.fromkeys([*firsts, *plain, *prefixed, *packed]))

    def _sized(self, path: ModelCase, length: int, rows: int, turn: int) -> ModelCase:
        model, longest = self.caller, self.caller.budget.longest
        length, rows = max(length, self.first), max(rows, self.min_rows)
        if model.few_shapes:
            length = next((size for size in (1, 4, 8, 67) if size >= length), longest)
            rows = 4 if rows > 1 else 1
        length = min(length, longest, self.last)
        # Source and target are by turns unequal either way, and equal.
        source = (length + 2, length, max(length - 2, 2))[turn % 3]
        documents = (2, min(length, 3), length * 2 // 3)[turn % 3]
        return replace(
            path,
            length=length,
            rows=min(rows, self.most_rows),
            source=min(source, longest) * model.has_source,
            prefix=path.prefix and max(2, length * (1 + turn % 3) // 4),
            documents=1 if path.documents == 1 else max(documents, 2),
            layout=turn,
        )

    def _short(self) -> Iterator[ModelCase]:
        """Every path at a few edge shapes, and then every short length."""
        paths = self._paths
        shapes = [(5, 3), (4, 4), (3, 1), (1, 1), (2, 2), (8, 2), (1, 3)]  # (length, rows)
        # Each pass visits every path and every shape; later passes pair them differently.
        for shift in range(len(shapes)):
            for turn in range(max(len(paths), len(shapes))):
                length, rows = shapes[(turn + shift) % len(shapes)]
                yield self._sized(paths[turn % len(paths)], length, rows, turn + shift // 2)
            lengths = range(6 + shift, 41, len(shapes))
            for length, path in zip(lengths, cycle(paths[shift:] or paths)):
                yield self._sized(path, length, 1 + length % 3, length)

    def _long(self) -> Iterator[ModelCase]:
        """Lengths just past a power of two, where kernels have a ragged tail."""
        for shift in range(len(self._paths)):
            for turn, length in enumerate([131, 67, 259, 35, 515, 128, 19, 1027]):
                path = self._paths[(turn + shift) % len(self._paths)]
                yield self._sized(path, length, 1 + (path.padding != "none"), turn + shift)

    def _at_the_limit(self) -> Iterator[ModelCase]:
        budget = self.caller.budget
        for path in self._paths:
            longest = 0
            while longest != (longest := budget.longest):  # which falls if memory runs out
                yield self._sized(path, longest, 1, turn=1)

    def _across_the_edges(self) -> Iterator[ModelCase]:
        """One row past the farthest that can be afforded is past the others too."""
        model = self.caller
        for edge in reversed(model.subject.all_edges if self.across_edges else ()):
            length = model.budget.crossing(edge) or 0
            if length > model.budget.longest:
                yield replace(model.small_case(length), layout=1, cuts=(length - 1, edge))
                if model.has_source:
                    yield replace(model.small_case(5), source=length)


class OnlyExamples(ModelCases):
    """For a further property of a claim, which adds nothing to what a pass says."""

    def planned(self, examples: Sequence[ModelCase]) -> Iterator[ModelCase]:
        return iter(() if self.caller.budget.is_light else examples)

    def strategy(self) -> None:
        return None

    def smaller(self, case: ModelCase) -> Iterator[ModelCase]:
        return iter(())

    simpler = neighbours = smaller  # type: ignore[assignment]

    def summary(self, tried: Sequence[ModelCase], drawn: int) -> Finding:
        return passed("")


def model_cases(**options: Any) -> Callable[[Trial[Model]], ModelCases]:
    """For `given`. The options are the fields of `ModelCases`."""
    return partial(ModelCases, **options)


def only_examples(**options: Any) -> Callable[[Trial[Model]], ModelCases]:
    return partial(OnlyExamples, **options)


def calling(function: str = "forward", **options: Any) -> Callable[[Trial[Model]], ModelCaller]:
    """For `through`. The options are those of `ModelCaller`."""
    return partial(ModelCaller, function=function, **options)
