"""`redkey.claim`, and which of the user's claims are in force."""

import inspect
import re
import sys
import traceback
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from types import CodeType
from typing import Any, get_args

from redkey_properties.subjects.base import Subject
from redkey_properties.subjects.zeros import Zeros
from redkey_spec.claim import CallableClaim, Claim, Registry
from redkey_spec.claims import CLAIMS
from redkey_spec.errors import Caution, UsageError, suggest

# An id must survive a known-failure file, which ignores case and ends it at a hyphen or a space.
_ID = re.compile(r"[a-z0-9_]+(\.[a-z0-9_]+)+")


@dataclass(frozen=True, eq=False)
class Provenance:
    """The import, or the notebook's cell, during which a claim was defined."""

    module: str = ""
    file: Path | None = None
    code: CodeType | None = None  # a new object each time that the module or the cell is run


@dataclass(frozen=True, eq=False, kw_only=True)
class OwnClaim(CallableClaim[..., Any]):
    kinds: tuple[type[Subject], ...]
    origin: Provenance

    def replaces(self, other: Claim) -> bool:
        """Whether this is the same definition run again, rather than a second use of its id."""
        return (
            isinstance(other, OwnClaim)
            and self.origin.file == other.origin.file
            and self.origin.code is not other.origin.code
            and getattr(self.rule, "__name__", "") == getattr(other.rule, "__name__", "")
        )


# By id: the claims of the whole process, and then those of each `collected` block that is open.
_DEFINED: list[dict[str, OwnClaim]] = [{}]


def claim(
    id: str,
    statement: str,
    *,
    applies_to: Any,
    source: str = "",
    rests_on: str | Claim | Iterable[str | Claim] = (),
) -> Callable[[Callable[..., Any]], OwnClaim]:
    """Make the decorated function a claim, which every check tries beside redkey's own.

    It is given the subject, and a seeded generator if it names `rng`. Returning None or true is a
    pass, an `AssertionError` a failure, and anything else an error. `applies_to` is a kind of
    subject, such as `redkey.Decoder`, or several. If a claim that it `rests_on` fails, it is
    inconclusive.
    """

    def require(condition: object, complaint: str) -> None:
        if not condition:
            raise UsageError(f"The claim {id!r:.100} {complaint}")

    require(
        isinstance(id, str) and _ID.fullmatch(id),
        "needs an id such as course.bounded: a topic, a dot and a name, in lower-case letters, "
        "digits and underscores.",
    )
    require(isinstance(statement, str) and statement.strip(), "needs a sentence as its statement.")
    require(isinstance(source, str), f"needs text as its source, not {source!r:.60}.")
    kinds = get_args(applies_to) or _one_or_several(applies_to)
    require(
        kinds and all(isinstance(kind, type) and issubclass(kind, Subject) for kind in kinds),
        f"must apply to kinds of subject, such as redkey.Decoder, not {applies_to!r:.60}.",
    )
    beneath = [each.id if isinstance(each, Claim) else each for each in _one_or_several(rests_on)]
    require(
        all(isinstance(each, str) for each in beneath),
        f"must rest on claims or their ids, not {rests_on!r:.60}.",
    )

    def register(rule: Callable[..., Any]) -> OwnClaim:
        from redkey.own.property import ASSERTS  # these import Hypothesis, which takes a while
        from redkey_properties.engine.registry import holds

        unapplied.detach()
        require(
            _is_plain(rule),
            "must be a plain function of the subject, and of `rng` if it wants one. "
            "Put @given on a function inside it, and call that.",
        )
        sentence = " ".join(statement.split())
        own = OwnClaim(id, sentence, rule, source, beneath, kinds=kinds, origin=_origin())
        _require_free_id(own, in_force())
        _DEFINED[-1][id] = own
        holds(own, *kinds, zeros=lambda _: Zeros({}))(ASSERTS)
        return own

    warning = Caution(f"The claim {id} decorates nothing, so it is not tried. Is its @ missing?")
    unapplied = weakref.finalize(register, warnings.warn, warning)
    return register


def in_force() -> list[OwnClaim]:
    """The claims that a check which starts now would try on any subject."""
    return list({own.id: own for level in _DEFINED for own in level.values()}.values())


@contextmanager
def collected() -> Iterator[list[OwnClaim]]:
    """The claims defined in this block, listed once it ends. They are not left in force.

    Those of a library that stays imported are, as it would not define them a second time.
    """
    claims: list[OwnClaim] = []
    modules = set(sys.modules)
    _DEFINED.append({})
    try:
        yield claims
    finally:
        for own in _DEFINED.pop().values():
            if own.origin.module in sys.modules and own.origin.module not in modules:
                _DEFINED[0][own.id] = own
            else:
                claims.append(own)


def registry_with(claims: Iterable[OwnClaim]) -> Registry:
    """redkey's claims and these. Only now can `rests_on` be checked: it may name a later claim."""
    by_id: dict[str, OwnClaim] = {}
    for own in dict.fromkeys(claims):
        _require_free_id(own, by_id.values())
        by_id[own.id] = own
    registry = Registry([*CLAIMS.values(), *by_id.values()])
    for own in by_id.values():
        for below in own.rests_on:
            if below not in registry:
                advice = suggest(below, registry)
                raise UsageError(f"{own.id} rests on {below!r}, which is no claim. {advice}")
    try:
        TopologicalSorter({own.id: own.rests_on for own in by_id.values()}).prepare()
    except CycleError as error:
        cycle = " rests on ".join(reversed(error.args[1]))
        raise UsageError(f"Claims can't rest on each other in a cycle: {cycle}.") from None
    return registry


def _require_free_id(own: OwnClaim, others: Iterable[OwnClaim]) -> None:
    for other in (*CLAIMS.values(), *others):
        if other.id == own.id and not own.replaces(other):
            home = (
                (other.origin.file or "this program") if isinstance(other, OwnClaim) else "redkey"
            )
            raise UsageError(f"There is a claim {own.id} already, in {home}. Choose another id.")


def _origin() -> Provenance:
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code.co_name == "<module>":
            module, file = frame.f_globals.get("__name__", ""), frame.f_globals.get("__file__")
            return Provenance(module, Path(file).resolve() if file else None, frame.f_code)
    return Provenance()


def _one_or_several(value: Any) -> tuple[Any, ...]:
    several = isinstance(value, Iterable) and not isinstance(value, str)
    return tuple(value) if several else (value,)


def _is_plain(rule: Any) -> bool:
    """Whether calling it with a subject would run its body."""
    try:
        signature = inspect.signature(rule)
        signature.bind("subject", **dict.fromkeys(signature.parameters.keys() & {"rng"}))
    except (TypeError, ValueError):
        return False
    lazy = inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction
    return not any(is_lazy(rule) for is_lazy in lazy)
