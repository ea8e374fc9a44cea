"""How much work a model gets. Costs are nominal, never timed, so that a seed repeats anywhere."""

from dataclasses import dataclass

from redkey_properties.engine.shapes import count_so_far
from redkey_properties.engine.trial import Trial
from redkey_properties.frameworks.modules import torch_modules
from redkey_properties.subjects.models import EncoderDecoder, Model

# A model larger than GPT-2 gets as many calls as GPT-2 does; fewer would prove too little.
_LARGEST = 125_000_000
SMALL = 10_000_000  # parameters; below it a call takes milliseconds, so thousands are affordable


@dataclass(frozen=True)
class Budget:
    """Costs are in nominal milliseconds on two cores."""

    size: int  # parameters
    share: float  # what an ordinary claim may spend, apart from its longest input
    longest: int  # the longest row that is tried
    tokens: int  # the most in one call: their logits must fit in memory

    def cost(self, rows: int, length: int) -> float:
        return _cost(self.size, rows, length)


def budget_for(trial: Trial[Model]) -> Budget:
    model = trial.subject
    size = min(size_of(model), _LARGEST)
    share = trial.effort(18 + size / 2e6, 70 + size / 1.7e5, 900 + size / 1.4e4)
    if isinstance(model, EncoderDecoder):  # each call runs two stacks, and there are more claims
        share *= 0.6
    # A row's attention is quadratic and its logits are wide, so both bound the length. A limit
    # that is only a little further is worth reaching: faults gather at the very end.
    longest = trial.effort(259, 4096 if model.max_length <= 4096 else 2051, 8195)
    tokens = max(trial.effort(2**26, 2**26, 2**28) // model.vocab_size, 32)
    longest = min(longest, model.max_length, tokens)
    while _cost(size, 1, longest) > trial.effort(150, 4000, 60_000):
        longest = 2 ** ((longest - 4).bit_length() - 1) + 3  # just past the edge below
    return Budget(size, share, max(longest, min(model.max_length, 8)), tokens)


def _cost(size: int, rows: int, length: int) -> float:
    call, token, pair = 0.9 + size * 4e-7, 0.008 + size * 1.8e-8, 4e-5 + size * 4e-12
    return call + rows * length * (token + length * pair)


def size_of(model: Model) -> int:
    """The number of parameters, or a guess from the vocabulary."""
    modules = torch_modules(model.forward)
    weights = [weight for module in modules for weight in module.parameters()]
    known = count_so_far(weights or model.parameters)
    return known or model.vocab_size * (2500 if model.vocab_size >= 8000 else 100)
