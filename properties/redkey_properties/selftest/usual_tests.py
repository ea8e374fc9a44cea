"""The tests that people usually write by hand: one short input, and `allclose` at 1e-4."""

from typing import Any

import numpy as np

from redkey_impl.arrays import Array, Ids
from redkey_properties import frameworks
from redkey_properties.subjects.models import Encoder, EncoderDecoder, Model, Writer

LENGTH, PADS = 8, 3  # tokens: as short as such tests usually are


def usual_tests_fail(model: Model, seed: int) -> bool:
    """Whether any of the five tests fails. As under pytest, one that raises has failed."""
    ordinary = np.delete(np.arange(model.vocab_size), list(model.reserved_ids))
    source, ids = np.random.default_rng(seed).choice(ordinary, (2, 1, LENGTH))
    other = ordinary[ordinary != ids[0, -1]][0]
    tests = _UsualTests(model, source)
    try:
        with frameworks.seeded(seed), np.errstate(all="ignore"):
            return not (
                tests.shape(ids)
                and tests.repeats(ids)
                and tests.last_token(ids, other)
                and tests.padding(ids)
                and tests.cache(ids)
            )
    except Exception:
        return True


class _UsualTests:
    def __init__(self, model: Model, source: Ids) -> None:
        self.model = model
        self.sources = [source] if isinstance(model, EncoderDecoder) else []

    def shape(self, ids: Ids) -> bool:
        outputs = self.forward(ids)
        return bool(outputs.shape[:2] == ids.shape and not np.isnan(outputs).any())

    def repeats(self, ids: Ids) -> bool:
        return _close(self.forward(ids), self.forward(ids))

    def last_token(self, ids: Ids, other: int) -> bool:
        """A new last token moves an encoder's earlier outputs, and none of a decoder's."""
        changed = np.column_stack([ids[:, :-1], [other]])
        still = _close(self.forward(ids)[:, :-1], self.forward(changed)[:, :-1])
        return still != isinstance(self.model, Encoder)

    def padding(self, ids: Ids) -> bool:
        """Padding on the right changes nothing."""
        if not self.model.accepts("forward", "keep"):
            return True
        padded = np.pad(ids, [(0, 0), (0, PADS)], constant_values=self.model.pad_id or 0)
        keep = np.arange(LENGTH + PADS)[None] < LENGTH
        return _close(self.forward(padded, keep=keep)[:, :LENGTH], self.forward(ids))

    def cache(self, ids: Ids) -> bool:
        """One token at a time gives the outputs of the full pass."""
        if not isinstance(self.model, Writer) or self.model.step is None:
            return True
        steps, state = [], None
        for slot in range(LENGTH):
            outputs, state = self.call("step", ids[:, slot : slot + 1], state)
            steps.append(frameworks.to_numpy(outputs))
        return _close(np.concatenate(steps, axis=1), self.forward(ids))

    def forward(self, ids: Ids, **given: Array) -> Array:
        return frameworks.to_numpy(self.call("forward", ids, **given))

    def call(self, function: str, ids: Ids, *state: Any, **given: Array) -> Any:
        """An argument without a default gets its plainest value."""
        plainest = {
            "keep": ids >= 0,
            "source_keep": np.ones((1, LENGTH), bool),
            "positions": np.arange(ids.shape[1])[None],
            "segments": ids * 0,
            "documents": ids * 0,
        }
        needed = {
            name: plainest[name] for name, must in self.model.extras[function].items() if must
        }
        return getattr(self.model, function)(*self.sources, ids.copy(), *state, **needed | given)


def _close(first: Array, second: Array) -> bool:
    return np.allclose(first, second, rtol=1e-4, atol=1e-4)
