"""A model as a writer: what `generate` wrote, held against what `forward` predicts."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from redkey_properties import frameworks
from redkey_properties.findings import Finding, Stop, failed, skipped
from redkey_properties.registry import declared_with_start
from redkey_properties.rig import noise
from redkey_properties.rig.rig import Rig
from redkey_properties.rig.scenes import Inputs, Scene
from redkey_properties.trial import Trial
from redkey_spec.evidence import Rows
from redkey_spec.model_subjects import EncoderDecoder, Writer
from redkey_spec.results import Verdict
from redkey_spec.visibility import NO_LENGTH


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
            return failed("generate wrote an id outside the vocabulary.", show_text(prompt, text))
        ended = eos in text or len(text) == count
        due = text if ended else [*text, eos]  # the end token itself may be left out
        logits = self.logits(prompt, text[: len(due) - 1])  # [len(due),V]
        for step, (token, scores) in enumerate(zip(due, logits, strict=True)):
            if token is not None and self._is_likeliest(token, scores):
                continue
            best = int(scores.argmax())
            shown = show_text(prompt, text, [*text[:step], best], step)
            where = f"Row {row}" if len(prompts.ids) > 1 else "It"
            if step == len(text):
                advice = "If it stops at an end token, declare `eos_id=`." if eos is None else ""
                return failed(
                    f"{where} stopped after {step} of {count} ids.", shown, notes=[advice]
                )
            message = f"{where} wrote {token} as new token {step}, where forward prefers {best}."
            repeats = _ends_in_a_repeat([*prompt.ids[0].tolist(), *text[:step], best])
            hint = "That would repeat the text: is a penalty or a ban on repeats left on?"
            return failed(message, shown, notes=[hint * repeats])
        return None

    def logits(self, prompt: Inputs, text: list[int]) -> Any:
        """What `forward` predicts after the prompt, and after each token of the text."""
        ids = np.array([[*prompt.ids[0], *text]], np.int64)
        slots = np.arange(ids.shape[1])[None]
        keep, zeros = np.ones(ids.shape, bool), np.zeros_like(ids)
        whole = replace(
            prompt, ids=ids, keep=keep, positions=slots, segments=zeros, documents=zeros
        )
        first = prompt.ids.shape[1]
        if self.rig.trial.verdict(NO_LENGTH) is not Verdict.FAIL:
            return self.rig.raw(whole)[0, first - 1 :]
        so_far = (whole.part(slots=slice(end)) for end in range(first, ids.shape[1] + 1))
        return np.stack([self.rig.raw(start)[0, -1] for start in so_far])

    def _is_likeliest(self, token: int, scores: Any) -> bool:
        # Rows past vocab_size pad the table, and generation may leave them out.
        best = scores[: self.model.vocab_size].max()
        size = np.sqrt(np.mean(np.square(scores[~self.rig.gauge.banned], dtype=np.float64)))
        if scores[token] >= best:
            return True
        return bool(best - scores[token] <= 4 * noise.tolerance(self.rig) * size)  # a near tie


def _ends_in_a_repeat(text: list[int]) -> bool:
    return any(text[start : start + 3] == text[-3:] for start in range(len(text) - 3))


def _read_rows(returned: Any) -> list[list[int]] | None:
    try:
        rows = [frameworks.to_numpy(row) for row in getattr(returned, "sequences", returned)]
    except (TypeError, ValueError):
        return None
    well_formed = all(row.ndim == 1 and (row.dtype.kind in "iu" or not row.size) for row in rows)
    return [row.tolist() for row in rows] if well_formed else None


def show_text(
    prompt: Inputs, text: list[int], due: list[int] | None = None, step: int = -1
) -> Rows:
    given = prompt.source if prompt.source.size else prompt.ids
    rows: dict[str, Any] = {"prompt": given[0].tolist(), "generated": text}
    if due:
        rows["greedy"] = due
    return Rows(rows, (step,) if due else ())


def author_for(trial: Trial[Writer]) -> Author:
    rig = Rig(trial)
    if rig.gauge.width < trial.subject.vocab_size:
        raise Stop(skipped("Let `forward` return logits rather than hidden states."))
    return Author(rig, trial.subject)


lacks_generate = declared_with_start("generate")
