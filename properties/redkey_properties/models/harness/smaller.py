"""From a case that fails to smaller ones, and to those that tell when the claim holds."""

from collections.abc import Iterator
from dataclasses import replace

from redkey_properties.engine.cases import towards_one
from redkey_properties.models.harness.caller import ModelCaller
from redkey_properties.models.harness.case import ModelCase

_SHORT = 6  # up to this length, other sides of padding are worth trying
_EFFORT = 3  # a smaller case must not pass only for being sampled more thinly
_MOST_TOKENS = 64  # that are made plain one by one
_LONG = 512  # tokens: nobody reads so many, and each try of such a row is costly


def optional_arguments(model: ModelCaller) -> tuple[str, ...]:
    """The arguments with a default in any of the model's functions."""
    named = (item for extras in model.subject.extras.values() for item in extras.items())
    return tuple(sorted({name for name, needed in named if not needed}))


def shapes(model: ModelCaller, case: ModelCase) -> Iterator[ModelCase]:
    case = replace(case, effort=_EFFORT)
    if case.length > _SHORT:
        yield replace(case, every_slot=False)
    yield replace(case, start=0)
    # Halving a long row takes a dozen costly steps, and most often ends just past a declared edge.
    for edge in model.subject.all_edges:
        if _MOST_TOKENS < edge < case.length - 1:
            yield _resized(case, edge + 1)
    at_an_edge = case.length > _MOST_TOKENS and case.length - 1 in model.subject.all_edges
    for length in towards_one(case.length):
        if at_an_edge and _MOST_TOKENS < length < case.length - 1:
            continue
        yield from _layouts(_resized(case, length))
        if case.rows == case.length:
            yield replace(_resized(case, length), rows=length)
        if case.source == case.length:
            yield replace(_resized(case, length), source=case.source)
    for rows in towards_one(case.rows):
        yield from _layouts(replace(case, rows=rows))
    for source in towards_one(case.source):
        yield from _layouts(replace(case, source=source))
    yield from (replace(case, start=start) for start in towards_one(case.start))
    if case.padding != "none":  # it brings arguments with it, which may be the real trigger
        yield replace(case, padding="none")
        yield replace(case, padding="none", optional=optional_arguments(model))
    if case.padding == "mixed":
        yield from (replace(case, padding=side) for side in ("right", "left"))
    yield from (replace(case, prefix=0), replace(case, alphabet=0))
    yield from (replace(case, documents=documents) for documents in towards_one(case.documents))
    yield from (_without(case, name) for name in case.optional)


def tokens(model: ModelCaller, case: ModelCase) -> Iterator[ModelCase]:
    """Without the tokens that play no part, and then with the lowest id wherever that serves."""
    if case.length > _LONG:
        return
    inputs, lowest = model.inputs(case), int(model.trial.ordinary_ids[0])
    ids, source = (tuple(each.ravel().tolist()) for each in (inputs.ids, inputs.source))
    if (case.rows, case.padding, case.documents, case.prefix) == (1, "none", 1, 0):
        for length in towards_one(case.length):
            for kept in ids[-length:], ids[:length]:
                yield replace(case, length=length, tokens=(kept, source))
    both = [*ids, *source]
    halves = slice(None), slice(len(both) // 2), slice(len(both) // 2, None)
    singles = (slice(index, index + 1) for index in range(len(both)) if len(both) <= _MOST_TOKENS)
    for part in (*halves, *singles):
        plain = list(both)
        plain[part] = [lowest] * len(both[part])
        if plain != both:
            yield replace(case, tokens=(tuple(plain[: len(ids)]), tuple(plain[len(ids) :])))


def neighbours(model: ModelCaller, case: ModelCase) -> Iterator[tuple[str, list[ModelCase]]]:
    """One input may pass by luck of where its padding fell, so a condition takes several."""
    for words, other in _contrasts(model, case):
        longer = (0, 0, 3, 3) if other.padding != case.padding else (0, 0, 0)
        turns = enumerate(longer[: 1 if other.length > _LONG else None])
        yield (
            words,
            [replace(other, layout=other.layout + n, length=other.length + x) for n, x in turns],
        )


def _layouts(case: ModelCase) -> Iterator[ModelCase]:
    """Where padding falls changes with the size, so a short case gets a second chance."""
    yield case
    if case.padding != "none" and case.length <= _SHORT:
        yield replace(case, layout=case.layout + 1)


def _resized(case: ModelCase, length: int) -> ModelCase:
    """At another length, keeping what the sizes had in common."""
    return replace(
        case,
        length=length,
        cuts=tuple(cut for cut in case.cuts if cut < length),
        source=length if case.source == case.length else case.source,
        documents=min(case.documents, max(length, 2)),
        prefix=min(case.prefix, max(length - 1, 2)),
    )


def _without(case: ModelCase, name: str) -> ModelCase:
    return replace(case, optional=tuple(other for other in case.optional if other != name))


def _contrasts(model: ModelCaller, case: ModelCase) -> Iterator[tuple[str, ModelCase]]:
    if case.padding != "none":
        yield "Holds without padding; fails with it.", replace(case, padding="none")
    for side in model.sides[:2]:
        if side != case.padding and case.length <= _SHORT:
            fails = "without" if case.padding == "none" else f"with {case.padding}"
            note = f"Holds with {side} padding; fails {fails} padding."
            yield note, replace(case, padding=side, rows=max(case.rows, 2))
    if case.rows > 1:
        fewer = replace(case, rows=case.rows - 1)
        yield f"Holds at batch size {fewer.rows}; fails at {case.rows}.", fewer
    if case.rows == case.length:
        note = "Fails when the batch size equals the length; holds with one more row."
        yield note, replace(case, rows=case.rows + 1)
    if case.source == case.length > 1:
        note = "Fails when source and target are equally long; holds with a longer source."
        yield note, replace(case, source=case.source + 1)
    if case.length > 4:
        note = f"Holds at length {case.length - 1:,}; fails at {case.length:,}."
        yield note, _resized(case, case.length - 1)
    if case.source > 4 and case.source != case.length:
        note = f"Holds for a source of {case.source - 1:,} tokens; fails for {case.source:,}."
        yield note, replace(case, source=case.source - 1)
    if case.start:
        note = f"Holds at positions from 0; fails at those from {case.start:,}."
        yield note, replace(case, start=0)
    if case.prefix:
        yield "Holds without a two-way prefix.", replace(case, prefix=0)
    if case.documents > 1:
        yield "Holds for a single document.", replace(case, documents=1)
    if case.alphabet:
        yield "Holds unless tokens repeat.", replace(case, alphabet=0)
    for name in optional_arguments(model):
        if name in case.optional:
            yield f"Holds without `{name}`; fails when it is passed.", _without(case, name)
        else:
            more = replace(case, optional=(*case.optional, name))
            yield f"Holds when `{name}` is passed; fails without it.", more
