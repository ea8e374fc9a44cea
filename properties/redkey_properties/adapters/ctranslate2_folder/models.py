"""CTranslate2's Encoder, Generator and Translator, as functions of ids."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from redkey_properties.frameworks import import_optional
from redkey_spec.inputs import Floats, Ids, Mask


@dataclass(frozen=True)
class EncoderModel:
    engine: Any

    def forward(self, ids: Ids, keep: Mask | None = None) -> Floats:
        return self.forward_with_segments(ids, keep)

    def forward_with_segments(
        self, ids: Ids, keep: Mask | None = None, segments: Ids | None = None
    ) -> Floats:
        types = None if segments is None else segments.tolist()
        return np.array(self.engine.forward_batch(*_dense(ids, keep), types).last_hidden_state)


@dataclass(frozen=True)
class GeneratorModel:
    engine: Any
    tokens: list[str]
    end_ids: list[int]

    def forward(self, ids: Ids, keep: Mask | None = None) -> Floats:
        return np.array(self.engine.forward_batch(*_dense(ids, keep)))

    def generate(self, ids: Ids, count: int) -> list[list[int]]:
        results = self.engine.generate_batch(
            _spelt(self.tokens, ids),
            max_length=count,
            include_prompt_in_result=False,
            end_token=self.end_ids,
            return_end_token=True,
        )
        return [result.sequences_ids[0] for result in results]


@dataclass(frozen=True)
class TranslatorModel:
    engine: Any
    source_tokens: list[str]
    tokens: list[str]
    end_ids: list[int]
    fixed_start: bool  # whether the engine puts the first token of a target in place itself

    def forward(self, source: Ids, target: Ids, source_keep: Mask | None = None) -> Floats:
        """It gives logits only as it writes, so it is made to write the target."""
        results = self._translate(
            source,
            source_keep,
            target_prefix=_spelt(self.tokens, target[:, self.fixed_start :]),
            max_decoding_length=target.shape[1],
            end_token=[],
            return_logits_vocab=True,
        )
        return np.array([[np.array(step) for step in result.logits[0]] for result in results])

    def generate(self, source: Ids, count: int, source_keep: Mask | None = None) -> list[list[int]]:
        results = self._translate(
            source,
            source_keep,
            max_decoding_length=count,
            end_token=self.end_ids,
            return_end_token=True,
        )
        return [list(map(self.tokens.index, result.hypotheses[0])) for result in results]

    def _translate(self, source: Ids, keep: Mask | None, **options: Any) -> Any:
        """Greedily, with no token banned and no source cut short."""
        rows = _spelt(self.source_tokens, source, keep)
        return self.engine.translate_batch(
            rows, beam_size=1, min_decoding_length=0, max_input_length=0, **options
        )


def _dense(ids: Ids, keep: Mask | None) -> list[Any]:
    """The ids with their padding, which is on the right, and each row's length."""
    lengths = np.full(len(ids), ids.shape[1]) if keep is None else keep.sum(axis=1)
    view = import_optional("ctranslate2", "ctranslate2").StorageView.from_array
    return [view(np.ascontiguousarray(array, np.int32)) for array in (ids, lengths)]


def _spelt(tokens: list[str], ids: Ids, keep: Mask | None = None) -> list[list[str]]:
    rows = ids if keep is None else [row[real] for row, real in zip(ids, keep, strict=True)]
    return [[tokens[token] for token in row] for row in rows]
