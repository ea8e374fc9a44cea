"""How alike a model and its original were, over all the inputs that were tried."""

from dataclasses import dataclass, field

from redkey_spec.inputs import Floats, ModelInputs


@dataclass(frozen=True)
class Sample:
    """Both models' narrow outputs for one input."""

    inputs: ModelInputs
    originals: Floats  # [B,T,K]
    outputs: Floats  # [B,T,K]
    gaps: Floats  # [B,T], 0 at padding


@dataclass
class Tally:
    gaps: list[float] = field(default_factory=list)
    seen: set[int] = field(default_factory=set)  # ids
    longest_padded: int = 0
    accepted: float = 0  # the typical gap of a copy whose quality is within its user's limit

    def add(self, sample: Sample) -> None:
        inputs = sample.inputs
        padded = (keep.shape[1] for keep in (inputs.keep, inputs.source_keep) if not keep.all())
        self.longest_padded = max([self.longest_padded, *padded])
        self.seen |= {*inputs.ids[inputs.keep].tolist()}
        self.gaps += sample.gaps[inputs.keep].tolist()
