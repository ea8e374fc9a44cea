"""From a scene that fails to the smallest one, and the conditions under which the claim holds."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from itertools import product

from redkey_properties.findings import Finding
from redkey_properties.rig.plans import Plan, optional_arguments
from redkey_properties.rig.rig import Rig
from redkey_properties.rig.scenes import Scene

_SHORT = 6  # up to this length every shape is tried; beyond it the length is bisected


def narrow(
    rig: Rig, plan: Plan, breaks: Callable[[Scene], Finding | None], scene: Scene, first: Finding
) -> tuple[Scene, Finding]:
    found = scene
    rig.allowance *= 3  # a smaller scene must not pass only for being sampled more thinly

    @cache
    def failure(candidate: Scene) -> Finding | None:
        finding = first if candidate == found else breaks(candidate)
        return finding if finding and finding.verdict is first.verdict else None

    while simpler := next(filter(failure, _simpler(scene, optional_arguments(rig))), None):
        scene = simpler
    for side in ("length", "source", "rows"):
        holds, fails = min(_SHORT, getattr(scene, side)), getattr(scene, side)
        while fails - holds > 1:
            middle = (holds + fails) // 2
            shorter = _resized(scene, **{side: middle})
            if failure(shorter):
                scene, fails = shorter, middle
            else:
                holds = middle

    finding = failure(scene) or first

    def holds_in(other: Scene) -> bool:
        """One input may pass by luck of where its padding fell, so a condition takes several."""
        longer = (0, 0, 3, 3) if other.padding != scene.padding else (0, 0, 0)
        versions = [
            replace(other, layout=other.layout + turn, length=other.length + extra)
            for turn, extra in enumerate(longer)
        ]
        # A scene that is ruled out, or that leaves a doubt, does not hold.
        tried, rig.doubt = len(rig.tried), None
        if not plan.allows(rig, other) or any(breaks(one) or rig.doubt for one in versions):
            return False
        return len(rig.tried) > tried

    # If it comes and goes, it means little that a neighbour or a smaller scene holds.
    if not (breaks(scene.redrawn(1)) and breaks(scene.redrawn(2))):
        return scene, finding
    conditions = [condition for condition, other in _contrasts(rig, scene) if holds_in(other)]
    # Other claims compare it with the scenes of `forward`, whose source is what `encode` reads.
    smallest = scene if rig.function == "forward" else replace(scene, length=1, source=scene.length)
    return scene, replace(finding, notes=(*conditions, *finding.notes), smallest=smallest)


def _resized(scene: Scene, **sizes: int) -> Scene:
    """Other sizes, keeping what the sizes had in common."""
    length = sizes.get("length", scene.length)
    source = sizes.get("source", length if scene.source == scene.length else scene.source)
    return replace(
        scene,
        length=length,
        source=source,
        rows=sizes.get("rows", scene.rows),
        documents=min(scene.documents, max(length, 2)),
        prefix=min(scene.prefix, max(length - 1, 2)),
    )


def _simpler(scene: Scene, every: tuple[str, ...]) -> Iterator[Scene]:
    """Scenes that are simpler in one way, the boldest step first."""

    def upto(size: int) -> range:
        return range(min(size, 1), min(size, _SHORT) + 1)

    def size(candidate: Scene) -> int:
        return candidate.rows * (candidate.length + candidate.source)

    shapes = product(upto(scene.length), upto(scene.rows), upto(min(scene.source, 4)))
    small = [_resized(scene, length=n, rows=b, source=s) for n, b, s in shapes]
    candidates = [
        *sorted((candidate for candidate in small if size(candidate) < size(scene)), key=size),
        *(replace(scene, rows=rows) for rows in range(1, min(scene.rows, 3))),
        replace(scene, padding="none"),
        # Padding brings arguments with it, which may be the real trigger.
        *([replace(scene, padding="none", optional=every)] if scene.padding != "none" else []),
        *(replace(scene, padding=side) for side in ("right", "left") if scene.padding == "mixed"),
        replace(scene, prefix=0),
        *(replace(scene, documents=count) for count in range(1, min(scene.documents, 3))),
        *(replace(scene, optional=_without(scene.optional, name)) for name in scene.optional),
    ]
    return (candidate for candidate in candidates if candidate != scene)


def _without(names: tuple[str, ...], name: str) -> tuple[str, ...]:
    return tuple(other for other in names if other != name)


def _contrasts(rig: Rig, scene: Scene) -> Iterator[tuple[str, Scene]]:
    """Neighbouring scenes, each with what it would mean if the claim held there."""
    if scene.padding != "none":
        yield "Holds without padding; fails with it.", replace(scene, padding="none")
    for side in rig.sides[:2]:
        if side != scene.padding and scene.length <= _SHORT:
            fails = "without" if scene.padding == "none" else f"with {scene.padding}"
            note = f"Holds with {side} padding; fails {fails} padding."
            yield note, replace(scene, padding=side, rows=max(scene.rows, 2))
    if scene.rows > 1:
        fewer = replace(scene, rows=scene.rows - 1)
        yield f"Holds at batch size {fewer.rows}; fails at {scene.rows}.", fewer
    if scene.rows == scene.length:
        note = "Fails when the batch size equals the length; holds with one more row."
        yield note, replace(scene, rows=scene.rows + 1)
    if scene.source == scene.length > 1:
        note = "Fails when source and target are equally long; holds with a longer source."
        yield note, replace(scene, source=scene.source + 1)
    if scene.length > 4:
        note = f"Holds at length {scene.length - 1:,}; fails at {scene.length:,}."
        yield note, _resized(scene, length=scene.length - 1)
    if scene.source > 4 and scene.source != scene.length:
        note = f"Holds for a source of {scene.source - 1:,} tokens; fails for {scene.source:,}."
        yield note, replace(scene, source=scene.source - 1)
    if scene.prefix:
        yield "Holds without a two-way prefix.", replace(scene, prefix=0)
    if scene.documents > 1:
        yield "Holds for a single document.", replace(scene, documents=1)
    for name in optional_arguments(rig):
        if name in scene.optional:
            fewer = replace(scene, optional=_without(scene.optional, name))
            yield f"Holds without `{name}`; fails when it is passed.", fewer
        else:
            more = replace(scene, optional=(*scene.optional, name))
            yield f"Holds when `{name}` is passed; fails without it.", more
