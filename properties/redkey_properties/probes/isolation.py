"""Probes for other rows, padding and other documents: none may change a row's outputs."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from redkey_properties.findings import Finding, failed, inconclusive, variant
from redkey_properties.registry import named, probe
from redkey_properties.rig import noise, pictures
from redkey_properties.rig.agreement import Comparison, agree
from redkey_properties.rig.hunt import every_path, hunt, one_row_if_rows_mix, with_padding
from redkey_properties.rig.independence import Leak, unfelt
from redkey_properties.rig.noise import steady_rig
from redkey_properties.rig.plans import Plan, aimed_slots, wide_scenes
from redkey_properties.rig.positions import against_running_positions
from redkey_properties.rig.rig import Rig
from redkey_properties.rig.scenes import Inputs, Mask, Scene
from redkey_properties.trial import Trial
from redkey_spec import isolation
from redkey_spec.model_subjects import Decoder, Encoder, EncoderDecoder, Model
from redkey_spec.results import Verdict
from redkey_spec.visibility import BOTH_SIDES, READS_PAST, WHOLE_SOURCE


@probe(isolation.ROWS_INDEPENDENT, Model)
def rows_independent(trial: Trial[Model]) -> Finding:
    rig = steady_rig(trial)

    def report(leak: Leak) -> Finding:
        message = f"Changing other rows moved {leak.output} {leak.amount}."
        advice = 'If the model is dynamically quantised, declare `precision="int8"`.'
        may_be_int8 = rig.model.precision is None and 1e-4 < leak.moved < 0.1
        return failed(message, leak.rows, notes=[advice] if may_be_int8 else [])

    def test(scene: Scene) -> Finding | None:
        inputs, rng = rig.stage(scene), rig.generator(5)

        def all_but(row: int) -> tuple[Inputs, Mask]:
            others = np.arange(scene.rows)[:, None] != row
            changed = rig.vary(
                inputs, rng, ids=others & inputs.keep, source=others & inputs.source_keep
            )
            return changed, ~others & inputs.keep

        rows = aimed_slots(rig, scene, 0, scene.rows - 1)[: rig.rounds(scene, least=2)]
        finding = unfelt(rig, inputs, map(all_but, rows), report)
        if finding or not rig.precision.shared_scales:
            return finding
        # That held within one batch, under one set of scales. Does it across two?
        outputs, (changed, watched) = rig.run(inputs), all_but(rows[0])
        moved = rig.gap(outputs, rig.run(changed)) * watched
        if not moved.any():
            return None
        row, slot = divmod(int(moved.argmax()), scene.length)
        again = (rig.gap(outputs, rig.run(all_but(row)[0]))[row, slot] for _ in range(4))
        if moved.max() > rig.precision.floor and all(x > rig.precision.floor for x in again):
            return report(Leak(inputs, changed, row, slot, moved.max(), rig.precision.floor))
        return inconclusive("In dynamic int8 the rows share their scales, and so do mix.")

    return hunt(rig, with_padding(rig, Plan(min_rows=2, besides=wide_scenes(rig))), test)


def _against_each_alone(rig: Rig, scene: Scene, routes: str, cause: str = "") -> Comparison:
    inputs = rig.stage(scene)
    together = rig.run(inputs)
    gaps = np.zeros(inputs.ids.shape)
    # Alone, a row gets the arguments that the scene asks for, and none that padding called for.
    plain = replace(inputs, optional=scene.optional)
    rows = aimed_slots(rig, scene, 0, scene.rows - 1)
    for row in rows[: rig.rounds(replace(scene, rows=1), least=2)]:
        one = (plain if scene.layout % 2 and not rig.names("positions") else inputs).alone(row)
        gaps[row, inputs.keep[row]] = rig.gap(together[row, inputs.keep[row]], rig.run(one)[0])
    return Comparison(inputs, gaps, routes, lambda: cause)


@probe(isolation.ROW_ALONE, Model)
def row_alone(trial: Trial[Model]) -> Finding:
    rig = Rig(trial)

    def compare(scene: Scene) -> Comparison:
        return _against_each_alone(rig, scene, "the batch and that row alone")

    return agree(rig, Plan(min_rows=2, besides=wide_scenes(rig)), compare)


def _lacks_keep(model: Model) -> str:
    argument = "source_keep" if isinstance(model, EncoderDecoder) else "keep"
    return "" if model.names("forward", "keep") else named("forward", argument)(model)


def _lacks_padding(model: Model) -> str:
    return "" if isinstance(model, Encoder) and model.pad_id is not None else _lacks_keep(model)


@probe(isolation.PADDING_FINITE, Model, needs=_lacks_padding)
def padding_finite(trial: Trial[Model]) -> Finding:
    rig = Rig(trial)
    finding = hunt(rig, Plan(rig.sides, shares=0.5), rig.exercise)
    # Only left padding before a causal mask leaves a query without a key.
    if rig.causal and "Holds with right padding; fails with left padding." in finding.notes:
        return finding.plus(note="Likely cause: a padded query has no key, so its softmax is 0/0.")
    return finding


@probe(isolation.PADDING_UNREAD, Model, needs=_lacks_keep)
def padding_unread(trial: Trial[Model]) -> Finding:
    finding = _padding_unread(steady_rig(trial))
    if finding.verdict.held and trial.subject.extras.get("encode"):  # it takes a mask too
        of_encoder = _padding_unread(steady_rig(trial, "encode"))
        return finding if of_encoder.verdict.held else of_encoder.plus(note="This is in `encode`.")
    return finding


def _padding_unread(rig: Rig) -> Finding:
    def report(leak: Leak) -> Finding:
        whose = "the source's padding" if leak.before.keep.all() else "the padding"
        return failed(f"Changing what {whose} holds moved {leak.output} {leak.amount}.", leak.rows)

    def test(scene: Scene) -> Finding | None:
        inputs, rng = rig.stage(scene), rig.generator(5)
        pads = {"ids": ~inputs.keep, "source": ~inputs.source_keep}
        # Neither side holds the pad id: a model may count positions by it, as RoBERTa does.
        before = rig.vary(inputs, rng, **pads)
        return unfelt(rig, before, [(rig.vary(before, rng, **pads), inputs.keep)], report)

    plan = Plan(
        rig.sides,
        prefixes=(False, rig.names("prefix")),
        prefix_paddings=rig.sides,  # wherever the prefix is taken to end, padding is not read
        shares=1.6,
        longest=rig.small,
        besides=wide_scenes(rig, rig.sides[-1]),
    )
    return hunt(rig, one_row_if_rows_mix(rig, plan), test)


@probe(isolation.PADDED_ALONE, Model, needs=_lacks_padding)
def padded_alone(trial: Trial[Model]) -> Finding:
    rig = Rig(trial)

    def compare(scene: Scene) -> Comparison:
        cause = ""
        if trial.verdict(isolation.PADDING_UNREAD).held:
            cause = "What the padding holds is not read, so it is its amount that counts. "
        if scene.padding != "right" and not rig.names("positions"):
            cause += "With absolute positions, left padding needs a `positions` argument."
        return _against_each_alone(rig, scene, "the padded batch and that row alone", cause.strip())

    finding = agree(rig, Plan(rig.sides, shares=2.5), compare)
    # A token that goes unread only under padding is the padding's fault too. Otherwise it is not.
    for claim in (BOTH_SIDES, READS_PAST, WHOLE_SOURCE) if finding.verdict.broken else ():
        reading = trial.finding(claim)
        smallest = reading.smallest or Scene(0)
        apart = finding.smallest and not finding.smallest.may_trigger(smallest)
        if reading.verdict is Verdict.FAIL and smallest.padding == "none" and not apart:
            return inconclusive(f"It rests on {claim.id}, which failed.")
    return finding


_HAS_DOCUMENTS = named("forward", "documents")


@probe(isolation.DOCUMENTS_ISOLATED, Encoder, Decoder, needs=_HAS_DOCUMENTS)
def documents_isolated(trial: Trial[Model]) -> Finding:
    rig = steady_rig(trial)

    def report(leak: Leak) -> Finding:
        return failed(f"Changing another document moved {leak.output} {leak.amount}.", leak.rows)

    def test(scene: Scene) -> Finding | None:
        inputs, rng = rig.stage(scene), rig.generator(5)

        def changes() -> Iterator[tuple[Inputs, Mask]]:
            numbers = aimed_slots(rig, scene, 0, scene.documents - 1 - rig.causal)
            chosen = [inputs.documents == number for number in numbers[: rig.rounds(scene, 2)]]
            if scene.documents > 3:  # every boundary at once
                chosen += [inputs.documents % 2 == parity for parity in (0, 1)]
            for this in chosen:
                # What a decoder reads of later documents is for the causal claims to find.
                others = ~this & (this.cumsum(axis=1) > 0) if rig.causal else ~this
                yield rig.vary(inputs, rng, ids=this & inputs.keep), others & inputs.keep

        return unfelt(rig, inputs, changes(), report)

    def explain(rig: Rig, scene: Scene, finding: Finding) -> Finding:
        return finding.plus(*pictures.grid(rig, scene))

    return hunt(rig, every_path(rig, Plan(shortest=2, packings=(True,), shares=2)), test, explain)


@probe(isolation.DOCUMENT_ALONE, Encoder, Decoder, needs=_HAS_DOCUMENTS)
def document_alone(trial: Trial[Model]) -> Finding:
    rig = Rig(trial)

    def compare(scene: Scene) -> Comparison:
        inputs = rig.stage(scene)
        packed = rig.run(inputs)
        gaps = np.zeros(inputs.ids.shape)
        for number in aimed_slots(rig, scene, 0, int(inputs.documents[0, -1]))[:4]:
            this = inputs.documents[0] == number
            one = inputs.part([0], this)
            alone = rig.run(replace(one, documents=one.documents * 0))
            gaps[0, this] = rig.gap(packed[0, this], alone[0])
        routes = "the packed row and that document alone"
        return Comparison(inputs, gaps, routes, lambda: _cause_of_packing(rig, inputs))

    finding = agree(rig, Plan(shortest=2, packings=(True,)), compare)
    if finding.verdict is not Verdict.FAIL or rig.names("positions"):
        return finding
    if objection := against_running_positions(trial):
        return finding.plus(note=f"Positions that run on do not explain it: {objection}")
    return variant("running_positions", finding.message, *finding.evidence)


def _cause_of_packing(rig: Rig, inputs: Inputs) -> str:
    if not rig.names("positions"):
        return ""
    last = inputs.documents[0] == inputs.documents[0, -1]
    one = inputs.part([0], last)
    running = replace(one, documents=one.documents * 0, positions=np.flatnonzero(last)[None])
    gap = rig.gap(rig.run(inputs)[0, last], rig.run(running)[0]).max()
    cause = "Likely cause: positions do not start again with each document."
    return cause if noise.tolerated(rig, gap) else ""
