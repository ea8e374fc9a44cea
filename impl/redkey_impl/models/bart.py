"""BART: an encoder like BERT's and a decoder like GPT-1's, joined by cross-attention."""

from redkey_impl.arrays import Array, Ids
from redkey_impl.models.encoder_decoder import TextToText


class Bart(TextToText):
    def embed(self, stack: str, tokens: Array, positions: Ids, segments: Ids | None) -> Array:
        if self.config.scale_embeddings:
            tokens = tokens * self.config.width**0.5
        x = tokens + self.position_vectors(stack, positions)
        return self.norm(f"{stack}.embedding_norm", x)
