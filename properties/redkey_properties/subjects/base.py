"""What all subjects share: plain functions, and a few declared facts that are checked at once."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from functools import cached_property
from numbers import Integral
from os import PathLike
from typing import Any, ClassVar, NamedTuple, Self

from redkey_properties.frameworks.devices import jax_device, torch_device
from redkey_properties.frameworks.modules import compiles_statically, device_of
from redkey_properties.frameworks.signatures import how_to_rename, signature_of
from redkey_spec.configs.config import LARGEST_VOCABULARY
from redkey_spec.errors import UsageError, suggest

Function = Callable[..., Any]

# By library, the classes whose objects may be given in place of a subject.
_LIBRARY_CLASSES = {
    "sentence_transformers": ("SentenceTransformer", "CrossEncoder"),
    "transformers": ("PreTrainedTokenizerBase", "Trainer"),
}


# The metadata of a field that only redkey's adapters set, so that no advice offers it to users.
INTERNAL = {"internal": True}


class Implied(str):
    """A keyword's value that the user did not give: a default, or what an adapter read off."""


class Call(NamedTuple):
    """How one of a subject's functions is called."""

    given: tuple[str, ...]  # always, by position
    offered: tuple[str, ...] = ()  # by keyword, if the function names them


@dataclass(frozen=True, eq=False)
class Subject:
    """Something to check. Subclasses add their functions and facts, and list their `CALLS`."""

    _: KW_ONLY
    name: str = ""
    arrays: str = "numpy"
    special_ids: Collection[int] = ()
    # Why a claim is skipped, by its id or its topic.
    cannot: Mapping[str, str] = field(default_factory=dict, metadata=INTERNAL)

    CALLS: ClassVar[dict[str, Call]] = {}
    IS_POOLED: ClassVar[bool] = False  # whether it has one output for each row, not each token
    LEARNS: ClassVar[bool] = False  # whether its functions need torch to record gradients

    def __new__(cls, *_: Any, **keywords: Any) -> Self:
        known = [each.name for each in fields(cls)]
        for keyword in keywords:
            if keyword not in known:
                advice = suggest(keyword, cls.keywords())
                raise UsageError(f"{cls.__name__} has no keyword {keyword!r}. {advice}")
        return super().__new__(cls)

    @classmethod
    def keywords(cls) -> list[str]:
        """Those that users may give."""
        return [each.name for each in fields(cls) if each.metadata != INTERNAL]

    def __post_init__(self) -> None:
        self.require_choice("arrays", ("numpy", "torch", "jax"))
        self.require(isinstance(self.name, str), f"name must be text, not {self.name!r}.")
        self.require(
            isinstance(self.special_ids, Collection),
            f"special_ids must be a list of ids, not {self.special_ids!r}.",
        )
        _ = self.extras  # reads each signature, and so refuses one that can't be called

    @cached_property
    def extras(self) -> dict[str, dict[str, bool]]:
        """For each function at hand: the offered arguments that it names, and if it needs them."""
        optional = {each.name for each in fields(self) if each.default is None}
        return {
            name: self._named_by(name, call)
            for name, call in self.CALLS.items()
            if getattr(self, name) is not None or name not in optional
        }

    def stand_ins_for(self, claim: str) -> Sequence["Subject"]:
        """Cheaper subjects with the same code, on which this claim is tried first."""
        return ()

    def accepts(self, function: str, argument: str) -> bool:
        return argument in self.extras.get(function, {})

    def device_for(self, function: str) -> Any:
        """Where that function gets its inputs. None leaves it to the framework."""
        return device_of(getattr(self, function))

    def _named_by(self, name: str, call: Call) -> dict[str, bool]:
        function = getattr(self, name)
        self.require(callable(function), f"{name} must be a function, not {function!r:.60}.")
        signature = signature_of(function)
        if signature is None:
            return {}
        usage = f"It is called as {name}({', '.join(call.given)})"
        try:
            bound = signature.bind_partial(*call.given).arguments
        except TypeError:
            raise self.refusal(f"{name}{signature} takes too few arguments. {usage}.") from None
        named = {}
        for argument, parameter in signature.parameters.items():
            variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            if argument in bound or variadic:
                continue
            needed = parameter.default is parameter.empty
            if argument in call.offered:
                named[argument] = needed
            elif needed:
                advice = suggest(argument, call.offered) if call.offered else f"{usage}."
                advice = how_to_rename(argument, call.offered, call.given) or advice
                raise self.refusal(f"{name} needs {argument!r}, which redkey can't give. {advice}")
        return named

    def refusal(self, complaint: str) -> UsageError:
        return UsageError(f"{type(self).__name__}: {complaint}")

    def require(self, holds: bool, complaint: str) -> None:
        if not holds:
            raise self.refusal(complaint)

    def require_an_original_like(self, kind: type["Subject"]) -> None:
        """A target, or a library's own object, becomes a subject when this one is checked."""
        original = vars(self)["against"]
        self.require(
            isinstance(original, kind | str | PathLike | None) or bool(library_class(original)),
            f"against must be a {kind.__name__} or a target, not {original!r:.60}.",
        )

    def require_choice(self, keyword: str, choices: Collection[str]) -> None:
        value = getattr(self, keyword)
        if not isinstance(value, str) or value not in choices:
            raise self.refusal(f"{keyword} can't be {value!r}. {suggest(str(value), choices)}")

    def require_whole(self, keyword: str, least: int) -> None:
        value = getattr(self, keyword)
        self.require(
            is_whole(value) and value >= least,
            f"{keyword} must be a whole number of at least {least}, not {value!r}.",
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class ArraySubject(Subject):
    """A function of arrays alone. It may have no weights to show its device, so it can name one."""

    device: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(
            self.arrays != "numpy" or self.device in (None, "cpu"),
            f'device={self.device!r} needs arrays="torch" or arrays="jax".',
        )
        try:
            _ = self._device
        except UsageError as error:
            raise self.refusal(str(error)) from None

    @cached_property
    def _device(self) -> Any:
        if self.device is None or self.arrays == "numpy":
            return None
        return (torch_device if self.arrays == "torch" else jax_device)(self.device)

    def device_for(self, function: str) -> Any:
        return self._device or super().device_for(function)


@dataclass(frozen=True, eq=False, kw_only=True)
class TokenSubject(Subject):
    """A subject with a vocabulary. Its keywords that end in `_id` or `_ids` are reserved ids."""

    vocab_size: int

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_whole("vocab_size", 2)
        self.require(
            self.vocab_size <= LARGEST_VOCABULARY,
            f"vocab_size is {self.vocab_size:,}; the limit is {LARGEST_VOCABULARY:,}.",
        )
        for keyword, token in self._declared_ids():
            self.require(
                is_whole(token) and 0 <= token < self.vocab_size,
                f"{keyword} has {token!r}, but ids run from 0 to {self.vocab_size - 1}. "
                f"Correct {keyword} or vocab_size.",
            )
        self.require(
            self.vocab_size - len(self.reserved_ids) >= 2,
            "fewer than 2 ids are left for ordinary tokens. Raise vocab_size, or reserve fewer.",
        )

    @cached_property
    def reserved_ids(self) -> frozenset[int]:
        """The ids that are never drawn as ordinary tokens."""
        return frozenset(int(token) for _, token in self._declared_ids())

    def _declared_ids(self) -> list[tuple[str, Any]]:
        declared = []
        for each in fields(self):
            value = getattr(self, each.name)
            if each.name.endswith("_ids"):
                self.require(isinstance(value, Collection), f"{each.name} must be a list of ids.")
                declared += [(each.name, token) for token in value]
            elif each.name.endswith("_id") and (value is not None or each.default is not None):
                declared.append((each.name, value))
        return declared


def compiles_each_shape(subject: Subject) -> bool:
    """Such a subject is given few shapes, as each takes seconds."""
    functions = (getattr(subject, name) for name in subject.extras)
    return subject.arrays == "jax" or any(map(compiles_statically, functions))


def library_class(value: Any) -> str:
    """The name of the one of `_LIBRARY_CLASSES` that it is an instance of, or else empty."""
    lineage = ((base.__module__.partition(".")[0], base.__name__) for base in type(value).__mro__)
    return next((name for module, name in lineage if name in _LIBRARY_CLASSES.get(module, ())), "")


def is_whole(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)
