"""One sentence, three questions: what each objective feeds the network, and what it scores.

The three predict the same word from different evidence, and score different numbers of targets.
That is why their losses can't be ranked. A place is an index into the sentence, and a slot is an
index into a stack's inputs.
"""

from dataclasses import dataclass

from redkey_spec.inputs import Mask
from redkey_spec.visibility import grid

Tokens = tuple[str, ...]
SENTENCE = ("red", "key", ".")
MARKERS = MASK, BOS, EOS, S0, S1 = "[MASK]", "BOS", "EOS", "<S0>", "<S1>"


@dataclass(frozen=True)
class Contract:
    inputs: Tokens  # of the stack that predicts
    targets: tuple[str | None, ...]  # one for each input; None is computed, but not scored
    places: tuple[int | None, ...]  # of each target that is a word of the sentence
    causal: bool
    source: Tokens = ()  # read through cross-attention

    @property
    def scored(self) -> Tokens:
        return tuple(target for target in self.targets if target is not None)

    def self_attention(self) -> Mask:
        return grid(len(self.inputs), len(self.inputs), causal=self.causal)

    def source_attention(self) -> Mask:
        return grid(len(self.source), len(self.source), causal=False)

    def cross_attention(self) -> Mask:
        return grid(len(self.inputs), len(self.source), causal=False)

    def evidence_at(self, slot: int) -> tuple[Tokens, Tokens]:
        """What the output in this slot may read: of the source, and of the inputs."""
        return (
            _visible(self.source, self.cross_attention()[slot]),
            _visible(self.inputs, self.self_attention()[slot]),
        )

    def evidence(self, target: str) -> tuple[Tokens, Tokens]:
        """The same, for the one slot that has this target."""
        if (count := self.targets.count(target)) != 1:
            raise ValueError(f"{count} slots have the target {target!r}. Use `evidence_at`.")
        return self.evidence_at(self.targets.index(target))

    def figures(self) -> list[str]:
        source = f"source `{' '.join(self.source)}`, decoder " if self.source else ""
        lines = [
            f"{source}input `{' '.join(self.inputs)}` is scored against "
            f"`{' '.join(self.scored)}` (targets: {len(self.scored)})"
        ]
        for slot, target in enumerate(self.targets):
            if target is not None:
                parts = [
                    f"`{' '.join(part)}` ({len(part)})" for part in self.evidence_at(slot) if part
                ]
                lines.append(f"{target} is predicted from {' and '.join(parts)}")
        return lines


def masked(sentence: Tokens, place: int) -> Contract:
    """BERT: one word is replaced, and only its slot is scored."""
    inputs = (*sentence[:place], MASK, *sentence[place + 1 :])
    places = tuple(slot if slot == place else None for slot in range(len(sentence)))
    targets = tuple(None if each is None else sentence[each] for each in places)
    return Contract(inputs, targets, places, causal=False)


def next_token(sentence: Tokens) -> Contract:
    """GPT: every slot is scored against the token that follows its own."""
    return _teacher_forced((*sentence, EOS), (*range(len(sentence)), None))


def span_removed(sentence: Tokens, start: int, stop: int) -> Contract:
    """T5: a sentinel takes the span's place in the source, and the decoder writes the span."""
    source = (*sentence[:start], S0, *sentence[stop:])
    targets = (S0, *sentence[start:stop], S1, EOS)
    return _teacher_forced(targets, (None, *range(start, stop), None, None), source)


def _teacher_forced(
    targets: Tokens, places: tuple[int | None, ...], source: Tokens = ()
) -> Contract:
    return Contract((BOS, *targets[:-1]), targets, places, causal=True, source=source)


def _visible(keys: Tokens, allowed: Mask) -> Tokens:
    return tuple(key for key, is_read in zip(keys, allowed, strict=True) if is_read)


MASKED = masked(SENTENCE, 0)
NEXT_TOKEN = next_token(SENTENCE)
SPAN_REMOVED = span_removed(SENTENCE, 0, 2)
