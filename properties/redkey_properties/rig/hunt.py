"""Look for a scene that breaks a test; if none does, say how hard it was tried."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace

from redkey_properties.findings import Finding, Stop, inconclusive, passed
from redkey_properties.rig import plans
from redkey_properties.rig.narrow import narrow
from redkey_properties.rig.plans import Plan
from redkey_properties.rig.rig import Rig
from redkey_properties.rig.scenes import Scene
from redkey_properties.search import falsify
from redkey_spec.isolation import PADDING_FINITE, ROWS_INDEPENDENT
from redkey_spec.results import Verdict

# Shorter rows can show a fault, but too little for a pass, if a known failure leaves no others.
TELLING = 4

# Returns nothing if the claim holds in this scene.
Test = Callable[[Scene], Finding | None]
# Adds pictures and likely causes to a failure. It costs calls, so it runs once, at the end.
Explain = Callable[[Rig, Scene, Finding], Finding]


def every_path(rig: Rig, plan: Plan) -> Plan:
    """Widen a plan to all that the model offers, except what another claim has found broken."""
    return one_row_if_rows_mix(rig, with_padding(rig, plan))


def with_padding(rig: Rig, plan: Plan) -> Plan:
    broken = rig.trial.verdict(PADDING_FINITE).broken
    return plan if broken else replace(plan, paddings=(*plan.paddings, *rig.sides))


def one_row_if_rows_mix(rig: Rig, plan: Plan) -> Plan:
    mixed = rig.trial.verdict(ROWS_INDEPENDENT) is Verdict.FAIL
    return replace(plan, max_rows=1) if mixed else plan


def hunt(rig: Rig, plan: Plan, test: Test, explain: Explain | None = None) -> Finding:
    avoided: dict[str, None] = {}  # the known failures that ruled a scene out, in order

    def breaks(scene: Scene) -> Finding | None:
        if not plan.allows(rig, scene):
            return None
        for claim, smallest in rig.trial.avoided.items():
            if scene.may_trigger(smallest):
                avoided[claim.id] = None
                return None
        rig.tried.append(scene)
        try:
            finding = test(scene)
        except Stop as stop:
            return stop.finding
        if finding and finding.verdict is Verdict.INCONCLUSIVE:
            rig.doubt = rig.doubt or finding
            return None
        return finding

    if found := _search(rig, plan, breaks):
        scene, finding = narrow(rig, plan, breaks, *found)
        if explain and finding.verdict is Verdict.FAIL:
            with suppress(Stop):
                return explain(rig, scene, finding)
        return finding
    known = " and ".join(avoided)
    if known and max((scene.length for scene in rig.tried), default=0) < TELLING:
        return inconclusive(f"It rests on {known}, which failed.")
    if not rig.tried:
        return inconclusive(f"Rows of {rig.budget.longest:,} tokens are too short to try this.")
    left_out = f" Inputs that may break {known} were left out." if known else ""
    return rig.doubt or passed(coverage(rig) + left_out)


def _search(rig: Rig, plan: Plan, breaks: Test) -> tuple[Scene, Finding] | None:
    def first_in(
        scenes: Iterable[Scene], allowance: float, at_least: int
    ) -> tuple[Scene, Finding] | None:
        limit, done = rig.spent + allowance, len(rig.tried) + at_least
        for scene in scenes:
            affordable = rig.spent + 2 * rig.cost(scene) <= limit or len(rig.tried) < done
            if affordable and scene not in rig.tried and (finding := breaks(scene)):
                return scene, finding
        return None

    allowance = plan.shares * rig.budget.share
    examples = int(allowance / 25 / rig.budget.cost(3, 12))
    # However slow the model, a major claim is tried on two kinds of padding.
    paths = min(len(plan.paddings), 2 if plan.shares > 1.5 else 1)
    return (
        first_in(plan.first, 0, len(plan.first))
        or falsify(rig.trial, plans.any_scene(rig, plan), breaks, examples, shrinks=30)
        or first_in(plans.short_scenes(rig, plan), allowance / 2, paths)
        or first_in(plan.besides, 0, len(plan.besides))
        or first_in(plans.longest_scenes(rig, plan), allowance / 4, plan.longest)
        or first_in(plans.long_scenes(rig, plan), allowance / 3, 0)
    )


def coverage(rig: Rig) -> str:
    lengths = [scene.length for scene in rig.tried]
    span = " to ".join(dict.fromkeys(f"{length:,}" for length in (min(lengths), max(lengths))))
    words = [f"Held on {len(lengths)} input{'s' * (len(lengths) > 1)} of {span} tokens"]
    if max(lengths) < rig.model.max_length:
        words[0] += f" (of {rig.model.max_length:,})"
    if (rows := max(scene.rows for scene in rig.tried)) > 1:
        words.append(f"in batches of up to {rows}")
    if sides := sorted({scene.padding for scene in rig.tried} - {"none"}):
        words.append(f"with {'/'.join(sides)} padding")
    rounding = f" Rounding moved outputs by up to {rig.rounding:.0e}." if rig.rounding else ""
    return f"{', '.join(words)}.{rounding}"
