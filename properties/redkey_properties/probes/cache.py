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
from redkey_properties.rig.rig import Rig
from redkey_properties.rig.scenes import Floats, Ids, Inputs, Scene
from redkey_properties.rig.stepping import stepped
from redkey_properties.trial import Trial
from redkey_spec.decoding import CHUNKS, FRESH, STEPS
from redkey_spec.model_subjects import Writer
from redkey_spec.results import Verdict
from redkey_spec.visibility import NO_LENGTH

# Given the fewest tokens that the first chunk may have: the slots where later chunks start.
Split = Callable[[Scene, int], list[int]]


def _takes_whole_keep(trial: Trial[Writer]) -> bool:
    """`keep` covers all tokens so far, unless `step` only accepts that of its new tokens."""
    rig = Rig(trial)
    inputs = rig.stage(replace(rig.small_scene(5), optional=("keep",)))
    for whole in (True, False) if trial.subject.names("step", "keep") else ():
        try:
            stepped(rig, inputs, [inputs.ids.shape[1] // 2], whole)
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
    plan = Plan(("none", *_sides(rig)), prefixes=prefixes, shares=shares, longest=longest)
    if switch := rig.trial.finding(NO_LENGTH).smallest:  # the steps must cross that length
        return replace(plan, besides=(rig.small_scene(switch.length + 2),))
    return plan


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
    cached = stepped(rig, inputs, starts, rig.trial.shared(_takes_whole_keep))
    gaps = rig.gap(_full_pass(rig, inputs, starts), cached)
    sizes = np.diff([0, *starts, scene.length]).tolist()
    chunks = " + ".join(map(str, sizes if len(sizes) < 8 else [*sizes[:3], "...", sizes[-1]]))
    routes = f"forward and step in chunks of {chunks}"
    return Comparison(inputs, gaps, routes, lambda: _cause(rig, inputs, starts, cached, gaps))


def _full_pass(rig: Rig, inputs: Inputs, starts: list[int]) -> Floats:
    """Where outputs depend on the length, each chunk gets a pass over the text so far."""
    if rig.trial.verdict(NO_LENGTH) is not Verdict.FAIL:
        return rig.run(inputs)
    chunks = pairwise([0, *starts, inputs.ids.shape[1]])
    return np.hstack([rig.run(inputs.part(slots=slice(end)))[:, start:] for start, end in chunks])


_WRONG_POSITIONS: dict[str, Callable[[Ids], Ids]] = {
    "positions restart in the cache": lambda right: right * 0,
    "a new token's position is one too low": lambda right: right - 1,
    "a new token's position is one too high": lambda right: right + 1,
}


def _told(rig: Rig, inputs: Inputs, first_step: int, mistake: Callable[[Ids], Ids]) -> Floats:
    """What `forward` gives if the tokens after the prompt get wrong positions."""
    right, new = inputs.positions, np.arange(inputs.ids.shape[1]) >= first_step
    return rig.run(
        inputs.at(np.where(new, mistake(right), right).clip(0, rig.model.max_length - 1))
    )


def _cause(rig: Rig, inputs: Inputs, starts: list[int], cached: Floats, gaps: Floats) -> str:
    """The first explanation that reproduces what `step` gave."""

    def same(one: Floats, other: Floats) -> bool:
        return noise.tolerated(rig, rig.gap(one, other).max())

    def steps(text: Inputs, starts: list[int]) -> Floats:
        return stepped(rig, text, starts, rig.trial.shared(_takes_whole_keep))

    if not starts or not noise.tolerated(rig, gaps[:, : starts[0]].max()):
        return "Already the first chunk differs, before anything is cached."
    slots, start = np.arange(inputs.ids.shape[1]), starts[-1]
    if rig.trial.claim is CHUNKS:
        other_end = rig.vary(inputs, rig.generator(10), ids=slots == slots[-1])
        if same(cached[:, :-1], steps(other_end, starts)[:, :-1]):
            return "Holds one token at a time."
        return "Holds one token at a time. Within a chunk, an output depends on a later token."
    last = inputs.part(slots=slice(start, None))
    if same(cached[:, start:], rig.run(replace(last, positions=last.positions * 0))):
        return "Likely cause: the cache is not read; a step equals its token alone."
    # After one cached token, restarting is being one too low. So a longer text must agree too.
    text = replace(_stage(rig, rig.small_scene(5)), optional=inputs.optional)
    singles = list(range(1, text.ids.shape[1]))
    for words, mistake in _WRONG_POSITIONS.items() if rig.names("positions") else ():
        told = (_told(rig, *case, mistake) for case in ((inputs, starts[0]), (text, 1)))
        if same(cached, next(told)) and same(steps(text, singles), next(told)):
            return f"Likely cause: {words}. `forward` gives the same when it is told so."
    # With absolute positions, only they can tell the copies of a repeated token apart.
    repeated = replace(text, ids=text.ids * 0 + text.ids[0, 0])
    full, singly = rig.run(repeated)[0], steps(repeated, singles)[0]
    if same(singly[-1], singly[0]) and not same(full[-1], full[0]):
        return "Likely cause: positions restart in the cache."
    return ""


_HAS_STEP = declared("step")


@probe(FRESH, Writer, needs=_HAS_STEP)
def fresh(trial: Trial[Writer]) -> Finding:
    rig = Rig(trial)

    def at_once(inputs: Inputs) -> Floats:
        return stepped(rig, _being_written(rig, inputs), [])

    def last_apart(inputs: Inputs) -> Floats:
        return stepped(rig, inputs, [inputs.ids.shape[1] - 1], trial.shared(_takes_whole_keep))

    def test(scene: Scene) -> Finding | None:
        text, other = _stage(rig, scene), _stage(rig, scene.redrawn(1))
        wider = _stage(rig, replace(scene, rows=scene.rows + 1))
        # A stale state may be replaced only when the shape changes, so that comes before `other`.
        first, _, _, last = map(last_apart, (text, wider, other, text))
        moved = rig.gap(first, last).max()
        if noise.tolerated(rig, moved):
            return None
        message = f"From state=None, one text gave outputs {moved:.1e} apart at different times."
        return failed(message, text.show())

    finding = hunt(rig, Plan(shortest=2, up_to=8, shares=0.5), test)
    return finding.unless(
        lambda: keyed_on_ids(rig, at_once, _sides(rig)) or keyed_on_start(rig, last_apart)
    )


@probe(STEPS, Writer, needs=_HAS_STEP)
def steps(trial: Trial[Writer]) -> Finding:
    rig = Rig(trial)
    split = _one_at_a_time(rig)
    plan = _plan(rig, 2.5, True)
    plan = replace(plan, besides=(*plan.besides, *wide_scenes(rig, plan.paddings[-1])))
    finding = agree(rig, plan, lambda scene: _against_forward(rig, split, scene))
    if rig.precision.coarse and not finding.verdict.broken:
        return _unread_cache(rig) or finding
    return finding


def _unread_cache(rig: Rig) -> Finding | None:
    """Coarse rounding can cover a small difference, but not that the cache counts for nothing."""
    moves_forward = 0
    for draw in range(rig.patience // 4):
        before = _stage(rig, rig.small_scene(2, draw=draw))
        after = rig.vary(before, rig.generator(10, draw), ids=np.array([True, False]))
        both = before.above(after)  # in one batch, for a model whose rows share their scales
        first, second = stepped(rig, both, [1], rig.trial.shared(_takes_whole_keep))[:, 1]
        if rig.gap(first, second):
            return None
        moves_forward += bool(rig.gap(*rig.run_both(before, after))[0, 1] > noise.quiet(rig))
    if moves_forward <= rig.patience // 8:
        return None
    message = "Changing the cached token never moved the next step's output, as it does forward's."
    return failed(message, before.show(after))


@probe(CHUNKS, Writer, needs=_HAS_STEP)
def chunks(trial: Trial[Writer]) -> Finding:
    rig = Rig(trial)
    split = _any_chunks(rig)
    plan = replace(_plan(rig, 1.5, rig.small), shortest=3)
    return agree(rig, plan, lambda scene: _against_forward(rig, split, scene))
