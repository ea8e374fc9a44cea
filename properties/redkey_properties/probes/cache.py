"""Probes that hold `step` against `forward`."""

from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise

import numpy as np

from redkey_properties.findings import Finding, Stop, failed
from redkey_properties.registry import declared, probe
from redkey_properties.rig import noise
from redkey_properties.rig.agreement import Comparison, agree
from redkey_properties.rig.hunt import hunt
from redkey_properties.rig.memos import keyed_on_ids, keyed_on_start
from redkey_properties.rig.plans import Plan, wide_scenes
from redkey_properties.rig.reading import read_outputs
from redkey_properties.rig.rig import Rig
from redkey_properties.rig.scenes import Floats, Inputs, Scene
from redkey_properties.trial import Trial
from redkey_spec.decoding import CHUNKS, FRESH, STEPS
from redkey_spec.model_subjects import Writer

# Given the fewest tokens that the first chunk may have: the slots where later chunks start.
Split = Callable[[Scene, int], list[int]]


def _stepped(rig: Rig, inputs: Inputs, starts: list[int], whole_keep: bool = True) -> Floats:
    """The outputs [B,T,D] of feeding `step` one chunk after another."""
    state, pieces = None, []
    for start, end in pairwise([0, *starts, inputs.ids.shape[1]]):
        chunk = inputs.part(slots=slice(start, end))
        given = (inputs.source, chunk.ids, state) if rig.has_source else (chunk.ids, state)
        keep = inputs.keep[:, :end] if whole_keep else chunk.keep
        returned = rig.call("step", chunk, *given, keep=keep)
        if not isinstance(returned, tuple | list) or len(returned) != 2:
            kind = type(returned).__name__
            raise Stop(failed(f"step returned a {kind}, not the pair (outputs, state)."))
        pieces.append(read_outputs(returned[0], "step", *chunk.ids.shape))
        state = returned[1]
    if len({piece.shape[2] for piece in pieces}) > 1:
        raise Stop(failed("step's outputs change their width from one call to the next."))
    return rig.cleaned(np.concatenate(pieces, axis=1), inputs)


def _takes_whole_keep(trial: Trial[Writer]) -> bool:
    """`keep` covers all tokens so far, unless `step` only accepts that of its new tokens."""
    rig = Rig(trial)
    inputs = rig.stage(replace(rig.small_scene(5), optional=("keep",)))
    for whole in (True, False) if trial.subject.names("step", "keep") else ():
        try:
            _stepped(rig, inputs, [inputs.ids.shape[1] // 2], whole)
        except Stop:
            continue
        return whole
    return True


def _sides(rig: Rig) -> list[str]:
    """Text is written after left padding, or from a source with any."""
    told = rig.model.names("step", "source_keep" if rig.has_source else "keep")
    return [side for side in rig.sides if told and (rig.has_source or side == "left")]


def _plan(rig: Rig, shares: float, longest: bool = False) -> Plan:
    prefixes = (False, rig.names("prefix") and rig.model.names("step", "prefix"))
    return Plan(("none", *_sides(rig)), prefixes=prefixes, shares=shares, longest=longest)


def _stage(rig: Rig, scene: Scene) -> Inputs:
    return _being_written(rig, rig.stage(scene))


def _being_written(rig: Rig, inputs: Inputs) -> Inputs:
    if rig.has_source:  # the target is being written, so it has no padding
        keep, slots = np.ones_like(inputs.keep), np.indices(inputs.ids.shape)[1]
        ids = rig.vary(inputs, rig.generator(8), ids=~inputs.keep).ids
        inputs = replace(inputs, ids=ids, keep=keep, positions=slots)
    return (
        inputs if rig.model.names("step", "segments") else replace(inputs, segments=inputs.ids * 0)
    )


def _one_at_a_time(rig: Rig) -> Split:
    def split(scene: Scene, least: int) -> list[int]:
        steps = max(rig.rounds(replace(scene, length=1, source=0)), 4)
        prompt = 1 if scene.layout % 2 else scene.length // 2
        return list(range(max(least, prompt, scene.length - steps), scene.length))

    return split


def _any_chunks(rig: Rig) -> Split:
    def split(scene: Scene, least: int) -> list[int]:
        rng = rig.generator(9, scene.layout)
        # The last chunk has several tokens if it can: that is the case that kernels get wrong.
        slots = np.arange(least, scene.length - 1)
        return sorted(rng.permutation(slots)[: rng.integers(1, 4)].tolist())

    return split


def _against_forward(rig: Rig, split: Split, scene: Scene) -> Comparison:
    inputs = _stage(rig, scene)
    # The first chunk holds a real token of every row, and all of a two-way prefix.
    starts = split(scene, max(int(inputs.keep.argmax(axis=1).max()) + 1, scene.prefix))
    cached = _stepped(rig, inputs, starts, rig.trial.shared(_takes_whole_keep))
    gaps = rig.gap(rig.run(inputs), cached)
    sizes = np.diff([0, *starts, scene.length]).tolist()
    chunks = " + ".join(map(str, sizes if len(sizes) < 8 else [*sizes[:3], "...", sizes[-1]]))
    routes = f"forward and step in chunks of {chunks}"
    return Comparison(inputs, gaps, routes, lambda: _cause(rig, inputs, starts, cached, gaps))


def _cause(rig: Rig, inputs: Inputs, starts: list[int], cached: Floats, gaps: Floats) -> str:
    def same(one: Floats, other: Floats) -> bool:
        return noise.tolerated(rig, rig.gap(one, other).max())

    if not starts or not noise.tolerated(rig, gaps[:, : starts[0]].max()):
        return "Already the first chunk differs, before anything is cached."
    if inputs.keep.all() and inputs.ids.shape[1] > (rig.model.window or np.inf):
        return "Likely cause: keys leave the cache's window too soon, or too late."
    if rig.trial.claim is CHUNKS:
        return (
            "Holds one token at a time. Likely cause: a chunk's triangle is missing, or it or the "
            "positions are counted from the first key rather than from the end of the cache."
        )
    if not (inputs.keep.all() and inputs.source_keep.all()):
        return "Likely cause: the cache forgets which slots are padding, or counts them."
    if len(inputs.ids) > 1:
        return "Likely cause: the rows of the cache are mixed up."
    last = inputs.part(slots=slice(starts[-1], None))
    if same(cached[:, starts[-1] :], rig.run(replace(last, positions=last.positions * 0))):
        return "Likely cause: the cache is not read; a step equals its token alone."
    # With absolute positions, only they can tell the copies of a repeated token apart.
    text = _stage(rig, rig.small_scene(5))
    repeated = replace(text, ids=text.ids * 0 + text.ids[0, 0], optional=inputs.optional)
    full = rig.run(repeated)[0]
    singly = list(range(1, len(full)))
    steps = _stepped(rig, repeated, singly, rig.trial.shared(_takes_whole_keep))[0]
    if same(steps[-1], steps[0]) and not same(full[-1], full[0]):
        return "Likely cause: positions restart in the cache."
    return "Likely cause: a position that is off by the cached length or by one, or a lost key."


_HAS_STEP = declared("step")


@probe(FRESH, Writer, needs=_HAS_STEP)
def fresh(trial: Trial[Writer]) -> Finding:
    rig = Rig(trial)

    def at_once(inputs: Inputs) -> Floats:
        return _stepped(rig, _being_written(rig, inputs), [])

    def last_apart(inputs: Inputs) -> Floats:
        return _stepped(rig, inputs, [inputs.ids.shape[1] - 1], trial.shared(_takes_whole_keep))

    def test(scene: Scene) -> Finding | None:
        text, other = _stage(rig, scene), _stage(rig, scene.redrawn(1))
        wider = _stage(rig, replace(scene, rows=scene.rows + 1))
        # A stale state may be replaced only when the shape changes, so that comes before `other`.
        first, _, _, last = map(last_apart, (text, wider, other, text))
        moved = rig.gap(first, last).max()
        if noise.tolerated(rig, moved):
            return None
        message = f"From state=None, one text gave outputs {moved:.1e} apart at different times."
        cause = "Likely cause: a cache or a counter that outlives its state."
        return failed(message, text.show(), notes=[cause])

    finding = hunt(rig, Plan(shortest=2, up_to=8, shares=0.5), test)
    return finding.unless(
        lambda: keyed_on_ids(rig, at_once, _sides(rig)) or keyed_on_start(rig, last_apart)
    )


@probe(STEPS, Writer, needs=_HAS_STEP)
def steps(trial: Trial[Writer]) -> Finding:
    rig = Rig(trial)
    split = _one_at_a_time(rig)
    plan = _plan(rig, 2.5, True)
    plan = replace(plan, besides=wide_scenes(rig, plan.paddings[-1]))
    return agree(rig, plan, lambda scene: _against_forward(rig, split, scene))


@probe(CHUNKS, Writer, needs=_HAS_STEP)
def chunks(trial: Trial[Writer]) -> Finding:
    rig = Rig(trial)
    split = _any_chunks(rig)
    plan = replace(_plan(rig, 1.5, rig.small), shortest=3)
    return agree(rig, plan, lambda scene: _against_forward(rig, split, scene))
