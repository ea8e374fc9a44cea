"""What `generate` wrote, held against what `forward` predicts."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from redkey_properties.engine import frameworks
from redkey_properties.engine.findings import Finding, Stop, failed, skipped
from redkey_properties.engine.registry import SkipReason, declared
from redkey_properties.engine.trial import Trial
from redkey_properties.models.harness import noise
from redkey_properties.models.harness.cases import ModelCase
from redkey_properties.models.harness.model_runner import ModelCaller
from redkey_spec.claims import causal, generation
from redkey_spec.evidence import Rows
from redkey_spec.inputs import Floats, ModelInputs
from redkey_spec.relations import Same
from redkey_spec.results import Verdict
from redkey_spec.subjects.models import EncoderDecoder, Model, Writer

_NEAR_TIE = 4  # tolerances, which are of a whole vector: two single logits may be further off


@dataclass(frozen=True)
class GenerationChecker:
    """Calls `generate`, and asks `forward` what it should have written."""

    runner: ModelCaller
    model: Writer

    def prompts(self, case: ModelCase) -> ModelInputs:
        inputs = self.runner.build_inputs(case)
        if not isinstance(self.model, EncoderDecoder):
            return replace(inputs, segments=inputs.ids * 0)
        start = inputs.part(slots=[0])
        return replace(start, ids=np.full_like(start.ids, self.model.start_id))

    def returned(self, prompts: ModelInputs, count: int) -> list[list[int]]:
        runner = self.runner
        if runner.has_source:
            keep = prompts.source_keep
            if not keep.all():  # here `keep` is the source's, so its padding calls for it
                prompts = replace(prompts, optional=(*prompts.optional, "keep"))
            given = prompts.source, count
            returned = runner.call("generate", prompts, *given, steps=count, keep=keep)
        else:
            returned = runner.call("generate", prompts, prompts.ids, count, steps=count)
        rows = _read_rows(returned)
        if rows is None or len(rows) != len(prompts.ids):
            message = f"generate did not return {len(prompts.ids)} rows of ids: {returned!r:.80}"
            raise Stop(failed(message))
        return rows

    def write(self, prompts: ModelInputs, count: int) -> list[list[int]]:
        rows = self.returned(prompts, count)
        if (longest := max(map(len, rows))) > count:
            advice = "It should return the new ids only, without the prompt or the start token."
            message = f"generate returned {longest} ids for count={count}."
            raise Stop(failed(message, notes=[advice]))
        return rows

    def fault(
        self, prompts: ModelInputs, row: int, written: list[int], count: int
    ) -> Finding | None:
        """What is wrong with one row, up to its end token."""
        eos, prompt = self.model.eos_id, prompts.alone(row)
        text = written[: written.index(eos) + 1] if eos in written else written
        if not all(0 <= token < self.runner.output_profile.width for token in text):
            return failed("generate wrote an id outside the vocabulary.", show_text(prompt, text))
        ended = eos in text or len(text) == count
        due = text if ended else [*text, eos]  # the end token itself may be left out
        logits = self.logits(prompt, text[: len(due) - 1])  # [len(due),V]
        rule = generation.batch if len(prompts.ids) > 1 else generation.greedy
        for step, (token, scores) in enumerate(zip(due, logits, strict=True)):
            if token is not None and self._ties(rule(scores, token, self.model.vocab_size), scores):
                continue
            best = int(scores.argmax())
            shown = show_text(prompt, text, [*text[:step], best], step)
            where = f"Row {row}" if len(prompts.ids) > 1 else "It"
            if step == len(text):
                advice = "If it stops at an end token, declare `eos_id=`." if eos is None else ""
                message = f"{where} stopped after {step} of {count} ids."
                return failed(message, shown, notes=[advice])
            message = f"{where} wrote {token} as new token {step}, where forward prefers {best}."
            repeats = _ends_in_a_repeat([*prompt.ids[0].tolist(), *text[:step], best])
            hint = "That would repeat the text: is a penalty or a ban on repeats left on?"
            return failed(message, shown, notes=[hint] if repeats else [])
        return None

    def logits(self, prompt: ModelInputs, text: list[int]) -> Any:
        """What `forward` predicts after the prompt, and after each token of the text."""
        ids = np.array([[*prompt.ids[0], *text]], np.int64)
        slots = np.arange(ids.shape[1])[None]
        keep, zeros = np.ones(ids.shape, bool), np.zeros_like(ids)
        whole = replace(
            prompt, ids=ids, keep=keep, positions=slots, segments=zeros, documents=zeros
        )
        first = prompt.ids.shape[1]
        if self.runner.trial.verdict(causal.no_length) is not Verdict.FAIL:
            return self.runner.raw(whole)[0, first - 1 :]
        so_far = (whole.part(slots=slice(end)) for end in range(first, ids.shape[1] + 1))
        return np.stack([self.runner.raw(start)[0, -1] for start in so_far])

    def _ties(self, same: Same, scores: Floats) -> bool:
        """Whether the written token's logit is the best, or within rounding of it."""
        if (shortfall := same.one - same.other) <= 0:
            return True
        allowed = scores[~self.runner.output_profile.banned]
        size = np.sqrt(np.mean(np.square(allowed, dtype=np.float64)))
        return bool(shortfall <= _NEAR_TIE * noise.tolerance(self.runner) * size)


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
    prompt: ModelInputs, text: list[int], due: list[int] | None = None, step: int = -1
) -> Rows:
    given = prompt.source if prompt.source.size else prompt.ids
    rows: dict[str, Any] = {"prompt": given[0].tolist(), "generated": text}
    if due:
        rows["greedy"] = due
    return Rows(rows, (step,) if due else ())


def generation_checker(trial: Trial[Writer]) -> GenerationChecker:
    runner = ModelCaller(trial)
    if runner.output_profile.width < trial.subject.vocab_size:
        raise Stop(skipped("Let `forward` return logits rather than hidden states."))
    return GenerationChecker(runner, trial.subject)


def declared_with_start(function: str) -> SkipReason:
    """For `needs`: this function, and the token that an encoder-decoder starts it from."""

    def reason(model: Model) -> str:
        keywords = (function, "start_id") if isinstance(model, EncoderDecoder) else (function,)
        return declared(*keywords)(model)

    return reason
