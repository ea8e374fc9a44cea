"""Probes for what an output must not read: its future, or anything beyond its window."""

from collections.abc import Iterator
from dataclasses import replace
from math import ceil

import numpy as np

from redkey_properties.findings import Finding, failed
from redkey_properties.registry import declared, probe
from redkey_properties.rig import pictures
from redkey_properties.rig.agreement import Comparison, agree
from redkey_properties.rig.hunt import every_path, hunt, one_row_if_rows_mix
from redkey_properties.rig.independence import Leak, unfelt
from redkey_properties.rig.noise import steady_rig
from redkey_properties.rig.plans import Plan, aimed_slots, wide_scenes
from redkey_properties.rig.rig import Rig
from redkey_properties.rig.scenes import Ids, Inputs, Mask, Scene
from redkey_properties.trial import Trial
from redkey_spec import visibility
from redkey_spec.model_subjects import Decoder, Encoder, EncoderDecoder, Model
from redkey_spec.results import Verdict

_EVERY_CUT = 2**20  # marks the scene that is cut at every slot, and what it is narrowed to


def _cuts(rig: Rig, scene: Scene, first: int, every: bool = False) -> Iterator[Ids]:
    """A slot for each row [B,1], call after call: all slots if affordable, else aimed ones."""
    slots = np.array(aimed_slots(rig, scene, first, scene.length - 1))
    rounds = min(len(slots), rig.rounds(scene, ceil(len(slots) / scene.rows) if every else 2))
    for turn in range(rounds):
        yield slots[(turn + rounds * np.arange(scene.rows)[:, None]) % len(slots)]


@probe(visibility.NO_FUTURE, Decoder, EncoderDecoder)
def no_future(trial: Trial[Model]) -> Finding:
    rig = steady_rig(trial)
    # A leak shows only if the change begins between the two tokens, so each cut needs a row.
    affordable = (
        n for n in (515, 259, 131, 67, 35, 19) if rig.budget.cost(n, n) < 4 * rig.budget.share
    )
    dense = min(next(affordable, 9), rig.budget.longest)

    def test(scene: Scene) -> Finding | None:
        inputs, slots, rng = rig.stage(scene), np.arange(scene.length), rig.generator(5)
        every = scene.length <= 8 or scene.layout >= _EVERY_CUT

        def from_cut_on(cut: Ids) -> tuple[Inputs, Mask]:
            blind = ~visibility.reads(slots, cut, causal=True, prefix=scene.prefix)
            return rig.vary(inputs, rng, ids=inputs.keep & (slots >= cut)), blind & inputs.keep

        changes = map(from_cut_on, _cuts(rig, scene, max(1, scene.prefix), every))
        return unfelt(rig, inputs, changes, _leaked)

    plan = Plan(
        shortest=2,
        prefixes=(False, rig.names("prefix")),
        packings=(False, rig.names("documents")),
        shares=4,
        longest=True,
    )
    plan = every_path(rig, plan)
    rows = min(plan.max_rows, 8, max(rig.budget.tokens // dense, 1))
    besides = [replace(rig.small_scene(dense, rows), layout=_EVERY_CUT), *wide_scenes(rig)]
    longest = rig.budget.longest
    if dense < longest and rig.budget.cost(1, longest) < rig.budget.share / 3:
        # Slots that are compared in half precision merge with only some of their neighbours.
        besides += [rig.small_scene(longest - less) for less in (1, 2)]
    finding = hunt(rig, replace(plan, besides=tuple(besides)), test, pictures.explain_leak)
    if finding.verdict is not Verdict.PASS:
        return finding
    aimed = "; longer rows were cut at their ends and at block edges" * (dense < longest)
    return replace(
        finding, message=f"{finding.message} Every cut was tried at length {dense}{aimed}."
    )


def _leaked(leak: Leak) -> Finding:
    changed = np.flatnonzero(leak.before.ids[leak.row] != leak.after.ids[leak.row]).tolist()
    if not changed:
        return failed(f"Changing another row moved {leak.output} {leak.amount}.", leak.rows)
    tokens = f"token {changed[0]}" if len(changed) == 1 else f"tokens {changed[0]} to {changed[-1]}"
    return failed(f"Changing {tokens} moved {leak.output} {leak.amount}.", leak.rows)


def _shortened(rig: Rig, scene: Scene, inputs: Inputs, length: int) -> Comparison:
    start = inputs.part(slots=slice(length))
    gaps = np.zeros(inputs.ids.shape)
    gaps[:, :length] = rig.gap(rig.run(inputs)[:, :length], rig.run(start))
    routes = f"{scene.length} tokens and only the first {length} of them"
    return Comparison(inputs, gaps, routes)


@probe(visibility.NO_LENGTH, Decoder, EncoderDecoder)
def no_length(trial: Trial[Model]) -> Finding:
    rig = Rig(trial)

    def compare(scene: Scene) -> Comparison:
        # With one source token there is no cross-attention mask to blame.
        inputs = rig.stage(replace(scene, source=min(scene.source, 1)))
        length = int(rig.generator(6, scene.layout).integers(1, min(scene.length, 33)))
        return _shortened(rig, scene, inputs, length)

    return agree(rig, one_row_if_rows_mix(rig, Plan(shortest=2, longest=True)), compare)


@probe(visibility.ANY_TARGET_LENGTH, EncoderDecoder)
def any_target_length(trial: Trial[Model]) -> Finding:
    rig = Rig(trial)

    def compare(scene: Scene) -> Comparison:
        return _shortened(rig, scene, rig.stage(scene), scene.length - 1)

    return agree(rig, one_row_if_rows_mix(rig, Plan(shortest=2)), compare)


def _lacks_window(model: Model) -> str:
    if not model.chunk:
        return declared("window", "layers")(model)
    # Chunks bound the reach at any depth, but only an encoder-decoder's encoder may have them.
    return declared("layers")(model) if isinstance(model, EncoderDecoder) else ""


@probe(visibility.CAUSAL_WINDOW, Decoder, EncoderDecoder, needs=_lacks_window)
@probe(visibility.TWO_WAY_WINDOW, Encoder, needs=_lacks_window)
def window(trial: Trial[Model]) -> Finding:
    rig, model = steady_rig(trial), trial.subject
    reach = model.max_length
    if model.window and model.layers:
        reach = visibility.reach(model.window, model.layers)

    def test(scene: Scene) -> Finding | None:
        inputs, slots, rng = rig.stage(scene), np.arange(scene.length), rig.generator(5)

        def changes() -> Iterator[tuple[Inputs, Mask]]:
            apart = [(slots < cut - reach, slots >= cut) for cut in _cuts(rig, scene, reach + 1)]
            if model.chunk:  # every edge between chunks at once
                odd = inputs.positions // model.chunk % 2 == 1
                apart += [(~odd, odd), (odd, ~odd)][: 1 + rig.causal]
            for early, late in apart:
                yield rig.vary(inputs, rng, ids=early & inputs.keep), late & inputs.keep
                if not rig.causal:
                    yield rig.vary(inputs, rng, ids=late & inputs.keep), early & inputs.keep

        return unfelt(rig, inputs, changes(), _leaked)

    shortest = min(reach + 1, model.chunk or reach + 1) + 1
    finding = hunt(rig, every_path(rig, Plan(shortest=shortest, shares=2, longest=True)), test)
    if finding.verdict is not Verdict.FAIL:
        return finding
    if model.chunk:
        return finding.plus(note=f"With chunk={model.chunk}, no layer reads across a block's edge.")
    note = f"With window={model.window} and layers={model.layers}, the reach is {reach}."
    return finding.plus(note=note)
