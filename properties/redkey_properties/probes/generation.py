"""Probes for greedy generation, alone and in a batch."""

from dataclasses import replace

from redkey_properties.findings import Finding, inconclusive
from redkey_properties.registry import probe
from redkey_properties.rig.author import Author, author_for, lacks_generate
from redkey_properties.rig.hunt import TELLING, hunt
from redkey_properties.rig.plans import Plan
from redkey_properties.rig.scenes import Scene, safe_length
from redkey_properties.trial import Trial
from redkey_spec.decoding import GREEDY, SOLO
from redkey_spec.model_subjects import Writer


def _writes_greedily(author: Author, plan: Plan) -> Finding:
    rig = author.rig
    # The text must stay as clear of a known failure as its prompt is.
    # Its last token is never fed in. A failure that needs padding or rows is left out as it is.
    failing = (smallest for smallest in rig.trial.avoided.values() if smallest.length > 1)
    plain = rig.small_scene(author.model.max_length, plan.min_rows)
    limits = (safe_length(x.length) + 1 for x in failing if x.length > 4 or plain.may_trigger(x))
    longest = min([author.model.max_length, *limits])

    def test(scene: Scene) -> Finding | None:
        prompts = author.prompts(scene)
        room = longest - prompts.ids.shape[1]
        count = min(max(rig.rounds(replace(scene, length=1, source=0)), 3), room)
        rows = author.write(prompts, count)
        faults = (author.fault(prompts, row, text, count) for row, text in enumerate(rows))
        return next(filter(None, faults), None)

    finding = hunt(rig, replace(plan, up_to=longest - (not rig.has_source)), test)
    if longest < min(TELLING, author.model.max_length) and not finding.verdict.broken:
        return inconclusive(f"It rests on {next(iter(rig.trial.avoided)).id}, which failed.")
    return finding


@probe(GREEDY, Writer, needs=lacks_generate)
def greedy(trial: Trial[Writer]) -> Finding:
    author = author_for(trial)
    prefixes = (False, author.rig.names("prefix") and author.model.names("generate", "prefix"))
    finding = _writes_greedily(author, Plan(max_rows=1, prefixes=prefixes, shares=1.5))
    return finding.unless(lambda: _shuns_repeats(author))


def _shuns_repeats(author: Author) -> Finding | None:
    """Try prompts `a b c x a b c` that go on with x: a penalty or a ban on repeats forbids it."""
    rig = author.rig
    if rig.has_source or author.model.max_length < 8:
        return None
    scene = rig.small_scene(7)
    for draw in range(min(rig.rounds(scene, least=0), 4)):
        prompt = author.prompts(scene.redrawn(draw))
        prompt.ids[0, 4:] = prompt.ids[0, :3]
        for _ in range(2):  # x changes what follows, but seldom twice
            if (best := author.logits(prompt, [])[0].argmax()) in rig.trial.ordinary_ids:
                prompt.ids[0, 3] = best
        if fault := author.fault(prompt, 0, author.write(prompt, 1)[0], 1):
            return fault
    return None


@probe(SOLO, Writer, needs=lacks_generate)
def solo(trial: Trial[Writer]) -> Finding:
    author = author_for(trial)
    rig, names = author.rig, trial.subject.extras["generate"]
    told = "keep" in names or "source_keep" in names
    sides = [side for side in rig.sides if told and (rig.has_source or side == "left")]
    many = (rig.small_scene(3, rows=24),) * rig.small  # for what only some prompts bring out
    return _writes_greedily(author, Plan((*sides, "none"), min_rows=2, besides=many, shares=1.5))
