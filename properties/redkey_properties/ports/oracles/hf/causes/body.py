"""A cause's body for transformers, and the means to alter a model for the length of one pass."""

from collections.abc import Callable, Iterable, Iterator, MutableMapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from redkey_properties.ports.causes.table import At, ModelCause
from redkey_properties.ports.oracles.hf.blueprint import Setting
from redkey_properties.ports.oracles.hf.sites import Site, weight_of

Undo = AbstractContextManager[Any]
Change = Callable[[Site, Any, Sequence[Site]], Undo]  # (site, value, all sites of the model)
Places = Callable[[Sequence[Site]], dict[str, str]]  # patterns of some sites, and words for them


class _Edit(NamedTuple):
    body: "TorchBody"
    at: At
    value: Any


@dataclass(frozen=True)
class Alteration:
    """What faults make of a model: it is built with other settings, and its sites are edited."""

    settings: tuple[Setting, ...] = ()
    edits: tuple[_Edit, ...] = ()

    def enter(self, sites: Sequence[Site], undo: ExitStack) -> None:
        # Whether a body fits may depend on what a site computes, so that is asked first.
        fitting = [(e, s) for e in self.edits for s in sites if e.at(s.name) and e.body.fits(s)]
        for edit, site in fitting:
            undo.enter_context(edit.body.change(site, edit.value, sites))


def each_site(sites: Sequence[Site]) -> dict[str, str]:
    return {site.pattern: f"`{site.label}`" for site in sites}


def all_or_each(sites: Sequence[Site]) -> dict[str, str]:
    each = each_site(sites)
    return {"": ""} | (each if len(each) > 1 else {})


@dataclass(frozen=True)
class TorchBody:
    """It changes the sites that it `fits`. Its places and values depend on the model."""

    cause: ModelCause
    change: Change
    fits: Callable[[Site], object]
    places: Places = all_or_each
    values: Callable[[Sequence[Site]], Iterable[Any]] = lambda _: [None]

    def among(self, sites: Sequence[Site]) -> ModelCause | None:
        """The table's entry, with this body and nothing that reads the reference's `Config`."""
        if not (fitting := list(filter(self.fits, sites))):
            return None

        def alter(model: Alteration, at: At, value: Any) -> Alteration:
            return replace(model, edits=(*model.edits, _Edit(self, at, value)))

        cause, values = self.cause, list(dict.fromkeys(self.values(fitting)))
        return ModelCause(
            cause.id,
            cause.words,
            alter,
            lambda _: values,
            cause.fit_range,
            cause.parts,
            self.places(fitting),
        )


def body_of(cause: ModelCause, **details: Any) -> Callable[[Change], TorchBody]:
    return lambda change: TorchBody(cause, change, **details)


@contextmanager
def replaced(owner: MutableMapping[str, Any], changes: dict[str, Any]) -> Iterator[None]:
    before = {key: owner[key] for key in changes if key in owner}
    owner.update(changes)
    try:
        yield
    finally:
        for key in changes.keys() - before.keys():
            del owner[key]
        owner.update(before)


def around(site: Site, change: Callable[..., Any]) -> Undo:
    """The site computes `change(plain forward, *arguments)`."""
    return replaced(vars(site.module), {"forward": partial(change, site.module.forward)})


def after(site: Site, change: Callable[[Any], Any]) -> Undo:
    return around(site, lambda plain, *args, **kwargs: change(plain(*args, **kwargs)))


def in_weights(site: Site, change: Callable[[Any], Any], *names: str) -> Undo:
    """Those of these weights that the site has. The change must make a new tensor."""
    weights = {name: weight_of(site, name) for name in names}
    changed = {name: change(weight) for name, weight in weights.items() if weight is not None}
    return replaced(vars(site.module), changed)  # an attribute comes before a parameter
