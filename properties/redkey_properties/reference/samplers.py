"""The reference's sampler as a subject."""

from typing import Any

from redkey_impl.sampling import sample
from redkey_properties.reference.objectives import generator
from redkey_properties.subjects.sampler import Sampler


def reference_sampler() -> Sampler:
    return sampler(temperature=0.8, top_k=12, top_p=0.9, min_p=0.05, name="reference sampler")


def sampler(name: str = "", vocab_size: int | None = None, **settings: Any) -> Sampler:
    return Sampler(
        lambda logits: sample(logits, generator(), **settings),
        name=name,
        vocab_size=vocab_size,
        **settings,
    )
