"""Writing one text as a `Generation` says: token by token, or by beam search."""

from typing import Any, NamedTuple

import numpy as np
from scipy.special import log_softmax

from redkey.inference.generation import Generation
from redkey_impl.arrays import Array
from redkey_impl.models.blocks import Cache
from redkey_impl.sampling import sample
from redkey_spec.errors import UsageError


class Continuation(NamedTuple):
    model: Any
    how: Generation
    prompt: list[int]  # for an encoder-decoder, its start token
    endings: list[int]

    def write(self, cache: Cache | None, seed: int) -> list[int]:
        """The prompt and what follows, with the end token if one was reached."""
        if self.how.num_beams > 1:
            return self._search(cache)
        rng, text, new = np.random.default_rng(seed), [*self.prompt], self.prompt
        while len(text) < self.how.max_length:
            logits, cache = self._step([new], cache)
            scores = self._constrained(logits[0], text)[None]  # [1, V]
            chosen = sample(scores, rng, **(self.how.sampling or {"temperature": 0}))
            text += (new := chosen.tolist())
            if text[-1] in self.endings:
                break
        return text

    def _search(self, cache: Cache | None) -> list[int]:
        """Keep the likeliest open texts, and return the finished one with the best score."""
        how, width = self.how, self.how.num_beams
        texts, new, totals = [self.prompt], [self.prompt], np.zeros(1)
        finished: list[tuple[float, list[int]]] = []
        for written in range(1, how.max_length - len(self.prompt) + 1):
            logits, cache = self._step(new, cache)
            scores = np.stack(list(map(self._constrained, log_softmax(logits, axis=-1), texts)))
            if how.renormalize_logits:
                scores = log_softmax(scores, axis=-1)
            scores = totals[:, None] + scores  # [beams, V]
            # So many that `width` stay open, even if each text could also end.
            best = np.argsort(-scores, axis=None)[: width * (1 + len(self.endings))]
            rows, tokens = np.divmod(best[np.isfinite(scores.flat[best])], scores.shape[1])
            totals = scores[rows, tokens]
            texts = [[*texts[row], int(token)] for row, token in zip(rows, tokens, strict=True)]
            ends = np.isin(tokens, self.endings) | (len(texts[0]) == how.max_length)
            for rank in np.flatnonzero(ends[:width]):
                finished.append((totals[rank] / written**how.length_penalty, texts[rank]))
            finished = sorted(finished, reverse=True)[:width]
            kept = np.flatnonzero(~ends)[:width]
            if not kept.size:
                break
            if len(finished) == width and self._is_over(totals[kept[0]], written, finished[-1][0]):
                break
            texts, new, totals = [texts[k] for k in kept], tokens[kept, None].tolist(), totals[kept]
            cache = _of_rows(cache, rows[kept])
        return finished[0][1]

    def _is_over(self, best_open: float, written: int, worst_finished: float) -> bool:
        """Whether no open text is expected to overtake a finished one."""
        how = self.how
        if how.early_stopping == "never" and how.length_penalty > 0:
            written = how.max_length - len(self.prompt)
        hopeless = best_open / written**how.length_penalty <= worst_finished
        return how.early_stopping is True or bool(hopeless)

    def _step(self, new: list[list[int]], cache: Cache | None) -> tuple[Array, Cache]:
        """The logits [B, V] after each row's new tokens."""
        hidden, cache = self.model.run("decoder", np.array(new), cache=cache)
        return self.model.logits(hidden[:, -1]), cache

    def _constrained(self, scores: Array, text: list[int]) -> Array:
        """The scores [V] of the token after `text`, with the penalties, bans and forced tokens."""
        how, scores = self.how, scores.copy()
        seen, penalty = scores[text], how.repetition_penalty
        scores[text] = np.where(seen < 0, seen * penalty, seen / penalty)

        banned = [word for word in how.bad_words_ids if word[1:] or word[0] not in self.endings]
        if size := how.no_repeat_ngram_size:
            banned += (text[start : start + size] for start in range(len(text) - size + 1))
        for *opening, last in banned:
            if text[len(text) - len(opening) :] == opening:
                scores[last] = -np.inf
        if len(text) < how.min_length:
            scores[self.endings] = -np.inf

        for length, forced in (
            (1, how.forced_bos_token_id),
            (how.max_length - 1, how.forced_eos_token_id),
        ):
            if len(text) == length and forced not in (None, []):
                scores[:] = -np.inf
                scores[forced] = 0
        scores[how.suppress_tokens] = -np.inf
        after_forced = len(self.prompt) == 1 and how.forced_bos_token_id is not None
        if len(text) == len(self.prompt) + after_forced:
            scores[how.begin_suppress_tokens] = -np.inf
        if np.isneginf(scores).all():
            raise UsageError("The checkpoint's settings ban every token. Write with --plain.")
        return scores


def _of_rows(cache: Cache, rows: Array) -> Cache:
    entries = {name: (keys[rows], values[rows]) for name, (keys, values) in cache.entries.items()}
    source = cache.source and cache.source._replace(hidden=cache.source.hidden[rows])
    return Cache(cache.length, entries, source)
