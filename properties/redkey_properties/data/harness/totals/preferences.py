"""Of preference pairs: how many are related, identical, or scored in some way."""

from abc import abstractmethod
from collections import Counter

import numpy as np

from redkey_properties.batches.batch import Batch
from redkey_properties.batches.guesses import NEARLY_ALWAYS
from redkey_properties.data.harness.pairs import PairFinder, is_paired
from redkey_properties.data.harness.pipeline import Pipeline
from redkey_properties.data.harness.totals import Totals
from redkey_properties.engine.findings import Finding, inconclusive, passed, variant
from redkey_spec.claims import preference
from redkey_spec.claims.preference import Pairs
from redkey_spec.inputs import Mask
from redkey_spec.tokens import shared_start

_FEWEST_PAIRS = 4
_MARKS = "Declare `tokenizer=` with a chat template, or `reply=`."


class _OfPairs(Totals):
    pairs = 0

    def __init__(self, source: Pipeline) -> None:
        super().__init__(source)
        self.finder = source.once(PairFinder)

    def add(self, batch: Batch) -> None:
        if is_paired(batch):
            pairs = self.finder.pairs(batch)
            self.pairs += len(pairs)
            self.count(batch, pairs)

    @abstractmethod
    def count(self, batch: Batch, pairs: Pairs) -> None: ...

    def keep_pair(self, batch: Batch, pairs: Pairs, wrong: Mask) -> None:
        """`wrong` has one value for each pair."""
        if not self.first_place and wrong.any():
            pair = int(wrong.argmax())
            self.first_place = f"in {batch.row_name(int(np.nonzero(batch.firsts)[0][pair]))}"
            self.first_shown = self.finder.both_sides(pairs, pair)


class Prompts(_OfPairs):
    unmarked = alike = trimmed = 0  # pairs: whose prompt nothing marks, and so on

    def __init__(self, source: Pipeline) -> None:
        super().__init__(source)
        chosen = [text for pairs in self.finder.sample for text in pairs.texts[: len(pairs)]]
        unrelated = [*map(shared_start, chosen, chosen[(len(chosen) + 1) // 2 :])]
        self._usually_shared = np.median(unrelated or [0])

    def count(self, batch: Batch, pairs: Pairs) -> None:
        unmarked = ((pairs.prompt_lengths == 0) & ~pairs.chats)[: len(pairs)]
        trimmed = pairs.trimmed[: len(pairs)]
        if batch.record.has_labels:  # then the other pairs show whether it is a limit that did it
            unmarked &= ~trimmed
            self.trimmed += int(trimmed.sum())
        alike = pairs.shared[: len(pairs)] > self._usually_shared
        self.unmarked += int(unmarked.sum())
        self.alike += int((unmarked & alike).sum())
        self.keep_pair(batch, pairs, unmarked & ~alike)

    @property
    def by_likeness(self) -> bool:
        """Whether only their likeness can show that the rows belong together."""
        return self.unmarked > self.pairs / 2 and self.pairs >= _FEWEST_PAIRS

    def summary(self) -> Finding:
        held = f"Held on {self.pairs:,} pairs."
        if self.by_likeness:
            return passed(
                f"Nothing marks the prompt. Of {self.unmarked:,} pairs, {self.alike:,} share more "
                "of their start than unrelated rows do."
            )
        if self.unmarked > self.pairs / 2 or self.trimmed == self.pairs:
            return inconclusive(f"Too few pairs show their whole prompt. {_MARKS}")
        if self.trimmed:
            return variant("trimmed", f"{held} In {self.trimmed:,} it is cut to two lengths.")
        return passed(held)


class Ties(_OfPairs):
    identical = cut = longest_run = _run = 0

    def count(self, batch: Batch, pairs: Pairs) -> None:
        # A reply may have a limit of its own.
        replies = pairs.rows.lengths - pairs.prompt_lengths
        at_a_limit = pairs.full | (replies >= replies.max())
        cut = pairs.identical & (at_a_limit & ~pairs.ended)[: len(pairs)]
        self.identical += int(pairs.identical.sum())
        self.cut += int(cut.sum())
        for is_tie in (pairs.identical & ~cut).tolist():
            self._run = (self._run + 1) * is_tie
            self.longest_run = max(self.longest_run, self._run)
        self.keep_pair(batch, pairs, pairs.identical)

    def summary(self) -> Finding:
        cut = f", {self.cut:,} of them as they were cut short" * bool(self.cut)
        return passed(f"Of {self.pairs:,} pairs, {self.identical:,} are identical{cut}.")


class Replies(_OfPairs):
    bare = echoing = replies = ended = unended = 0  # as the rules have them
    _plain = _alike = _tails = 0  # without a chat's marks: pairs, those that begin alike, and rows

    def __init__(self, source: Pipeline) -> None:
        super().__init__(source)
        lengths = ((p.rows.lengths - p.prompt_lengths).max() for p in self.finder.sample)
        self._longest_reply = max(lengths, default=0)
        self._variants: Counter[str] = Counter()

    def count(self, batch: Batch, pairs: Pairs) -> None:
        rows, plain = pairs.rows, ~pairs.chats[: len(pairs)]
        alike = pairs.alike_at_first & plain
        self._plain += int(plain.sum())
        self._alike += int((alike & ~pairs.identical).sum())
        self.bare += int((alike & (pairs.prompt_lengths[: len(pairs)] <= 1)).sum())
        self.echoing += int(pairs.echoing.sum())

        cut = pairs.full | (rows.lengths - pairs.prompt_lengths >= self._longest_reply)
        unended = rows.labelled & ~pairs.ended & ~cut
        self.replies += int(rows.labelled.sum())
        self.ended += int(pairs.ended.sum())
        self.unended += int(unended.sum())
        self.keep_pair(batch, pairs, unended.reshape(2, -1).any(axis=0) | pairs.echoing)
        self._tails += int((~rows.scored[rows.to_end == 1] & rows.labelled & ~pairs.chats).sum())

        scored = rows.scored & rows.spread(pairs.chats)
        departures = {
            "earlier_replies": rows.in_reply & ~pairs.own_turn,
            "with_opening": preference.whole_openings(pairs) & ~rows.reopening,
            "with_newline": rows.after_reply & ~pairs.ends & (rows.before_reply == 0),
        }
        self._variants.update({name: (scored & at).sum() for name, at in departures.items()})

    @property
    def end(self) -> str:
        """In words."""
        tokenizer, eos_id = self.facts.tokenizer, self.facts.eos_id
        if eos_id is None:
            return "as they end in no one token"
        return repr(tokenizer.decode([eos_id]) if tokenizer else eos_id)

    def summary(self) -> Finding:
        if self._alike > max(NEARLY_ALWAYS * self._plain, self.pairs / 2):
            return inconclusive(
                f"In {self._alike:,} of {self.pairs:,} pairs the first scored token is the same in "
                f"both rows, so it may be the prompt's. {_MARKS}"
            )
        if self._tails > self.replies / 2 and "eos_id" in self.facts.guessed:
            return inconclusive("The rows' last token is not scored. Declare eos_id: is it that?")
        if not self.replies:
            return inconclusive("No label is scored.")
        held = f"Held on {self.replies:,} replies."
        if self.ended < self.replies:
            held += f" {self.replies - self.ended:,} of them stop before their end token."
        names = [name for name in preference.scored.variants if self._variants[name]]
        others = "".join(f" {preference.scored.variants[name]}" for name in names[1:])
        return variant(names[0], held + others) if names else passed(held)
