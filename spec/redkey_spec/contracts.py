"""One sentence, three questions: what each objective feeds the network, and what it scores.

The three predict the same word from different evidence, and score different numbers of targets.
That is why their losses can't be ranked.
"""

from dataclasses import dataclass

from redkey_spec.visibility import grid

Tokens = tuple[str, ...]
SENTENCE = ("red", "key", ".")


@dataclass(frozen=True)
class Contract:
    inputs: Tokens  # of the stack that predicts
    targets: tuple[str | None, ...]  # one for each input; None is computed, but not scored
    causal: bool
    source: Tokens = ()  # read through cross-attention

    @property
    def scored(self) -> Tokens:
        return tuple(target for target in self.targets if target)

    def evidence(self, target: str) -> tuple[Tokens, Tokens]:
        """What the position that predicts `target` may read: of the source, and of the inputs."""
        length = len(self.inputs)
        visible = grid(length, length, causal=self.causal)[self.targets.index(target)]
        return self.source, tuple(self.inputs[key] for key in visible.nonzero()[0])

    def figures(self) -> list[str]:
        source = f"source `{' '.join(self.source)}`, decoder " if self.source else ""
        lines = [
            f"{source}input `{' '.join(self.inputs)}` is scored against "
            f"`{' '.join(self.scored)}` (targets: {len(self.scored)})"
        ]
        for target in self.scored:
            parts = (f"`{' '.join(part)}` ({len(part)})" for part in self.evidence(target) if part)
            lines.append(f"{target} is predicted from {' and '.join(parts)}")
        return lines


def masked(sentence: Tokens, place: int) -> Contract:
    inputs = (*sentence[:place], "[MASK]", *sentence[place + 1 :])
    targets = tuple(word if slot == place else None for slot, word in enumerate(sentence))
    return Contract(inputs, targets, causal=False)


def next_token(sentence: Tokens) -> Contract:
    return _teacher_forced((*sentence, "EOS"))


def span_removed(sentence: Tokens, start: int, stop: int) -> Contract:
    source = (*sentence[:start], "<S0>", *sentence[stop:])
    return _teacher_forced(("<S0>", *sentence[start:stop], "<S1>", "EOS"), source)


def _teacher_forced(targets: Tokens, source: Tokens = ()) -> Contract:
    return Contract(("BOS", *targets[:-1]), targets, causal=True, source=source)


MASKED = masked(SENTENCE, 0)
NEXT_TOKEN = next_token(SENTENCE)
SPAN_REMOVED = span_removed(SENTENCE, 0, 2)
