"""Probes that hold `generate` against `forward`."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from redkey_properties import frameworks
from redkey_properties.findings import Finding, Stop, failed, inconclusive, passed, skipped
from redkey_properties.registry import declared, probe
from redkey_properties.rig import noise
from redkey_properties.rig.hunt import hunt
from redkey_properties.rig.plans import Plan
from redkey_properties.rig.rig import Rig
from redkey_properties.rig.scenes import Inputs, Scene
from redkey_properties.trial import Trial
from redkey_spec.decoding import GREEDY, SOLO, STOPS
from redkey_spec.evidence import Rows
from redkey_spec.model_subjects import EncoderDecoder, Writer


@dataclass(frozen=True)
class Author:
    """Calls `generate`, and asks `forward` what it should have written."""

    rig: Rig
    model: Writer

    def prompts(self, scene: Scene) -> Inputs:
        inputs = self.rig.stage(scene)
        if not isinstance(self.model, EncoderDecoder):
            return replace(inputs, segments=inputs.ids * 0)
        start = inputs.part(slots=[0])
        return replace(start, ids=np.full_like(start.ids, self.model.start_id))

    def write(self, prompts: Inputs, count: int) -> list[list[int]]:
        rig = self.rig
        rig.spent += count * rig.budget.cost(len(prompts.ids), 1)
        if rig.has_source:
            keep = prompts.source_keep
            if not keep.all():  # here `keep` is the source's, so its padding calls for it
                prompts = replace(prompts, optional=(*prompts.optional, "keep"))
            returned = rig.call("generate", prompts, prompts.source, count, keep=keep)
        else:
            returned = rig.call("generate", prompts, prompts.ids, count)
        rows = _read_rows(returned)
        if rows is None or len(rows) != len(prompts.ids):
            message = f"generate did not return {len(prompts.ids)} rows of ids: {returned!r:.80}"
            raise Stop(failed(message))
        if (longest := max(map(len, rows))) > count:
            advice = "It should return the new ids only, without the prompt or the start token."
            raise Stop(
                failed(f"generate returned {longest} ids for count={count}.", notes=[advice])
            )
        return rows

    def fault(self, prompts: Inputs, row: int, written: list[int], count: int) -> Finding | None:
        """What is wrong with one row, up to its end token."""
        eos, prompt = self.model.eos_id, prompts.alone(row)
        text = written[: written.index(eos) + 1] if eos in written else written
        if not all(0 <= token < self.rig.gauge.width for token in text):
            return failed("generate wrote an id outside the vocabulary.", _show(prompt, text))
        ended = eos in text or len(text) == count
        due = text if ended else [*text, eos]  # the end token itself may be left out
        logits = self.logits(prompt, text[: len(due) - 1])  # [len(due),V]
        for step, (token, scores) in enumerate(zip(due, logits, strict=True)):
            if token is not None and self._is_likeliest(token, scores):
                continue
            best = int(scores.argmax())
            shown = _show(prompt, text, [*text[:step], best], step)
            where = f"Row {row}" if len(prompts.ids) > 1 else "It"
            if step == len(text):
                advice = "If it stops at an end token, declare `eos_id=`." if eos is None else ""
                return failed(
                    f"{where} stopped after {step} of {count} ids.", shown, notes=[advice]
                )
            message = f"{where} wrote {token} as new token {step}, where forward prefers {best}."
            return failed(message, shown)
        return None

    def logits(self, prompt: Inputs, text: list[int]) -> Any:
        """What `forward` predicts after the prompt, and after each token of the text."""
        ids = np.array([[*prompt.ids[0], *text]], np.int64)
        slots = np.arange(ids.shape[1])[None]
        keep, zeros = np.ones(ids.shape, bool), np.zeros_like(ids)
        whole = replace(
            prompt, ids=ids, keep=keep, positions=slots, segments=zeros, documents=zeros
        )
        return self.rig.raw(whole)[0, prompt.ids.shape[1] - 1 :]

    def _is_likeliest(self, token: int, scores: Any) -> bool:
        # Rows past vocab_size pad the table, and generation may leave them out.
        best = scores[: self.model.vocab_size].max()
        size = np.sqrt(np.mean(np.square(scores[~self.rig.gauge.banned], dtype=np.float64)))
        if scores[token] >= best:
            return True
        return bool(best - scores[token] <= 4 * noise.tolerance(self.rig) * size)  # a near tie


def _read_rows(returned: Any) -> list[list[int]] | None:
    try:
        rows = [frameworks.to_numpy(row) for row in getattr(returned, "sequences", returned)]
    except (TypeError, ValueError):
        return None
    well_formed = all(row.ndim == 1 and (row.dtype.kind in "iu" or not row.size) for row in rows)
    return [row.tolist() for row in rows] if well_formed else None


def _show(prompt: Inputs, text: list[int], due: list[int] | None = None, step: int = -1) -> Rows:
    given = prompt.source if prompt.source.size else prompt.ids
    rows: dict[str, Any] = {"prompt": given[0].tolist(), "generated": text}
    if due:
        rows["greedy"] = due
    return Rows(rows, (step,) if due else ())


def _author(trial: Trial[Writer]) -> Author:
    rig = Rig(trial)
    if rig.gauge.width < trial.subject.vocab_size:
        raise Stop(skipped("Let `forward` return logits rather than hidden states."))
    return Author(rig, trial.subject)


def _writes_greedily(author: Author, plan: Plan) -> Finding:
    rig = author.rig

    def test(scene: Scene) -> Finding | None:
        prompts = author.prompts(scene)
        room = author.model.max_length - prompts.ids.shape[1]
        count = min(max(rig.rounds(replace(scene, length=1, source=0)), 3), room)
        rows = author.write(prompts, count)
        faults = (author.fault(prompts, row, text, count) for row, text in enumerate(rows))
        return next(filter(None, faults), None)

    return hunt(rig, replace(plan, up_to=author.model.max_length - (not rig.has_source)), test)


def _lacks_generate(model: Writer) -> str:
    return declared("generate", *["start_id"] * isinstance(model, EncoderDecoder))(model)


@probe(GREEDY, Writer, needs=_lacks_generate)
def greedy(trial: Trial[Writer]) -> Finding:
    author = _author(trial)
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
            return fault.plus(note="Likely cause: a penalty or a ban on repeats is left on.")
    return None


@probe(SOLO, Writer, needs=_lacks_generate)
def solo(trial: Trial[Writer]) -> Finding:
    author = _author(trial)
    rig, names = author.rig, trial.subject.extras["generate"]
    told = "keep" in names or "source_keep" in names
    sides = [side for side in rig.sides if told and (rig.has_source or side == "left")]
    many = (rig.small_scene(3, rows=24),) * rig.small  # for what only some prompts bring out
    return _writes_greedily(author, Plan((*sides, "none"), min_rows=2, besides=many, shares=1.5))


@probe(STOPS, Writer, needs=lambda model: _lacks_generate(model) or declared("eos_id")(model))
def stops(trial: Trial[Writer]) -> Finding:
    author, eos = _author(trial), trial.subject.eos_id
    count = min(author.rig.patience // 4 + 2, trial.subject.max_length // 2)
    if fault := _ends_in_the_prompt(author):
        return fault
    pairs = list(filter(None, (_found_endings(author, count), _bred_endings(author, count))))
    if not pairs:
        return inconclusive("No prompt that was tried leads the model to its end token.")
    for batch in (batch for pair in pairs for batch in (pair.part([0]), pair)):
        for row, text in enumerate(author.write(batch, count)):
            if fault := author.fault(batch, row, text, count):
                return fault
            tail = text[text.index(eos) + 1 :] if eos in text else []
            if tail and not _is_filler(author, batch.alone(row), text, tail):
                message = f"It went on writing after the end token {eos}."
                return failed(message, _show(batch.alone(row), text))
    return passed("A row ended at its end token, alone and in a batch.")


def _ends_in_the_prompt(author: Author) -> Finding | None:
    """An end token that was given, as between the turns of a chat, ends nothing."""
    rig, model = author.rig, author.model
    # Where the end token may serve as padding, a prompt that holds one is ambiguous.
    if rig.has_source or model.pad_id in (None, model.eos_id) or model.max_length < 8:
        return None
    for draw in range(rig.patience // 24 or 1):
        prompt = author.prompts(rig.small_scene(4, draw=draw))
        prompt.ids[0, 1] = np.array(model.eos_id)
        if fault := author.fault(prompt, 0, author.write(prompt, 3)[0], 3):
            return fault.plus(note="Likely cause: an end token in the prompt counts as written.")
    return None


def _is_filler(author: Author, prompt: Inputs, text: list[int], tail: list[int]) -> bool:
    """After its end a row may hold end tokens or padding; anything else was written."""
    model = author.model
    if set(tail) <= {model.eos_id, model.pad_id} or max(tail) < 0:
        return True
    if model.pad_id is not None or len(set(tail)) > 1 or tail[0] >= model.vocab_size:
        return False
    # No pad id was declared: one repeated id is padding, unless the model would have chosen it.
    return bool(author.logits(prompt, text[: -len(tail)])[-1].argmax() != tail[0])


def _found_endings(author: Author, count: int) -> Inputs | None:
    """Two random prompts of one length: one whose text ends early, and one that outlasts it."""
    rig, eos, found = author.rig, author.model.eos_id, None
    for length in (3, 2, 9)[: rig.trial.effort(1, 3, 3)]:
        length = min(length, author.model.max_length - count)
        prompts = author.prompts(rig.small_scene(length, rows=rig.patience // 3))
        if rig.has_source and eos is not None and eos != author.model.pad_id:
            prompts.source[:4, -1] = eos  # a trained model ends its text where its source ends
        texts = author.write(prompts, count)
        # A batch may be cut short as a whole, so a row that wrote the end token comes first.
        ends = [text.index(eos) if eos in text else len(text) + 0.5 for text in texts]
        if min(ends) < count - 2:
            found = prompts.part([np.argmin(ends), np.argmax(ends)])
            if max(ends) > min(ends):
                break
    return found


def _bred_endings(author: Author, count: int) -> Inputs | None:
    """A prompt that ends at once, bred from those that come closest to it, and another."""
    rig, eos, rng = author.rig, author.model.eos_id, author.rig.trial.rng
    scene = rig.small_scene(min(4, author.model.max_length - count), rows=rig.patience // 3)
    prompts, field = author.prompts(scene), "source" if rig.has_source else "ids"
    for _ in range(int(2 * rig.budget.share / rig.cost(scene))):
        logits = rig.raw(prompts)[:, -1]  # [B,V]
        order = np.argsort(logits.max(axis=1) - logits[:, eos])
        if logits[order[0]].argmax() == eos:
            return prompts.part(order[[0, -1]])
        mutations = rng.random(getattr(prompts, field).shape) < 0.4
        mutations[0] = False
        prompts = rig.vary(prompts.part([order[0]] * scene.rows), rng, **{field: mutations})
    return None
