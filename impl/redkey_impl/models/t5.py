"""T5 and Flan-T5. Tokens have no position: each score has a learned bias for its distance."""

import numpy as np

from redkey_impl.arrays import Array, Ids
from redkey_impl.models.encoder_decoder import TextToText


class T5(TextToText):
    def score_bias(self, stack: str, queries: Ids, keys: Ids) -> Array:
        """[1, H, T, K], from one table that all the layers of a stack share."""
        buckets = self.bucket(stack, keys - queries[:, None])
        return self.look_up(f"{stack}.relative_bias", buckets).transpose((2, 0, 1))[None]

    def bucket(self, stack: str, offsets: Ids) -> Ids:
        """An offset is key - query. The encoder gives half its buckets to each direction."""
        if stack == "decoder":
            return self.distance_bucket(np.maximum(-offsets, 0), self.config.buckets)
        half = self.config.buckets // 2
        return self.distance_bucket(np.abs(offsets), half) + half * (offsets > 0)

    def distance_bucket(self, distances: Ids, buckets: int) -> Ids:
        """Half the buckets hold one distance each; the rest widen up to `max_distance`."""
        exact = buckets // 2
        # In base 2, a distance that falls exactly on an edge is not rounded to the wrong side.
        reach = np.log2(np.maximum(distances, 1) / exact) / np.log2(
            self.config.max_distance / exact
        )
        far = exact + (reach * (buckets - exact)).astype(np.int64)
        return np.where(distances < exact, distances, np.minimum(far, buckets - 1))

    def logits(self, hidden: Array) -> Array:
        return super().logits(hidden * self.output_scale())

    def output_scale(self) -> float:
        """The original T5 shrinks what goes into its tied head; Flan-T5 does not."""
        return float(self.config.width**-0.5 if self.config.scale_output else 1)
