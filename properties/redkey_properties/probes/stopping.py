"""The probe for where generation ends, and its search for prompts that lead there."""

import numpy as np

from redkey_properties.findings import Finding, failed, inconclusive, passed
from redkey_properties.registry import declared, probe
from redkey_properties.rig.author import Author, author_for, lacks_generate, show_text
from redkey_properties.rig.scenes import Inputs
from redkey_properties.trial import Trial
from redkey_spec.decoding import STOPS
from redkey_spec.model_subjects import Writer


@probe(STOPS, Writer, needs=lambda model: lacks_generate(model) or declared("eos_id")(model))
def stops(trial: Trial[Writer]) -> Finding:
    author, eos = author_for(trial), trial.subject.eos_id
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
                return failed(message, show_text(batch.alone(row), text))
    return passed("A row ended at its end token, alone and in a batch.")


def _ends_in_the_prompt(author: Author) -> Finding | None:
    """An end token that was given, as between the turns of a chat, ends nothing."""
    rig, model = author.rig, author.model
    # Where the end token may serve as padding, a prompt that holds one is ambiguous.
    if rig.has_source or model.pad_id in (None, model.eos_id) or model.max_length < 8:
        return None
    for draw in range(rig.patience // 6):
        prompt = author.prompts(rig.small_scene(4, draw=draw))
        prompt.ids[0, 1] = np.array(model.eos_id)
        (text,) = author.write(prompt, 3)
        if fault := author.fault(prompt, 0, text, 3):
            ended = set(text) <= {model.eos_id, model.pad_id}
            cause = "Likely cause: an end token in the prompt counts as written."
            return fault.plus(note=cause) if ended else fault
        if len(text) == 3 and model.eos_id not in text:  # a text that ends anyway shows nothing
            break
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
