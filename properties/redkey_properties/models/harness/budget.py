"""How much work a model gets. Costs are nominal, never timed, so that a seed repeats anywhere."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

from redkey_properties.engine.shapes import count_so_far
from redkey_properties.engine.trial import Trial
from redkey_properties.frameworks.modules import device_type, torch_modules
from redkey_properties.subjects.models import EncoderDecoder, Model

SMALL = 10_000_000  # parameters; below it a call takes milliseconds, so thousands are affordable
_PER_TOKEN = 320  # parameters that cost as much as writing and reading one logit does


class Device(NamedTuple):
    """What a kind of device affords. Costs are in nominal milliseconds, and triples by profile."""

    # Of a call, each token, and each pair in a row: a constant cost, and one for each parameter.
    call: tuple[float, float]
    token: tuple[float, float]
    pair: tuple[float, float]
    largest: float  # a larger model gets as many calls as this one; fewer would prove too little
    longest: tuple[int, int, int]  # row
    outputs: tuple[int, int, int]  # the most in one call, which must fit in memory

    def cost(self, size: float, rows: int, length: int) -> float:
        rates = self.call, self.token, self.pair
        call, token, pair = (fixed + size * by_size for fixed, by_size in rates)
        return call + rows * length * (token + length * pair)


TWO_CORES = Device(
    call=(0.9, 4e-7),
    token=(0.008, 1.8e-8),
    pair=(4e-5, 4e-12),
    largest=125e6,
    longest=(259, 2051, 8195),
    outputs=(2**28, 2**30, 2**31),
)
GPU = Device(  # an H100, on which 8 billion parameters take 1.4 s for 32,768 tokens
    call=(3, 3e-9),
    token=(1e-4, 4e-12),
    pair=(1e-8, 4e-17),
    largest=8e9,
    longest=(2051, 32_771, 131_075),
    outputs=(2**30, 2**33, 2**34),
)
# The most that one call may cost: on the longest row, and on one that crosses a declared edge.
_A_CALL, _ACROSS_AN_EDGE = (150, 4000, 60_000), (4000, 20_000, 600_000)


class Budget:
    def __init__(self, trial: Trial[Model], width: Callable[[], int]) -> None:
        """`width` is that of its outputs, which takes a call."""
        self._model, self._effort, self._width = trial.subject, trial.effort, width
        # Apple's GPU shares the processor's memory, and is nearer to its speed.
        place = device_type(self._model.forward)
        self.device = TWO_CORES if place in ("cpu", "meta", "mps") else GPU
        self.size = size_with_logits(self._model)
        # Its stand-ins are tried in full, so it gets only what its own weights can show.
        self.is_light = self.size >= SMALL and bool(self._model.stand_ins)
        self.too_many: int | None = None  # tokens in one call, on which memory ran out

    @cached_property
    def share(self) -> float:
        """What an ordinary claim may spend, apart from its longest input."""
        size = min(self.size, TWO_CORES.largest) * (not self.is_light)
        share = self._effort(18 + size / 2e6, 70 + size / 1.7e5, 900 + size / 1.4e4)
        # Each call of an encoder-decoder runs two stacks, and it has more claims.
        share *= 0.6 if isinstance(self._model, EncoderDecoder) else 1
        return share if self.device is TWO_CORES else share / 2

    @property
    def tokens(self) -> int:
        """The most in one call."""
        return min(self._by_outputs, self.too_many * 5 // 8 if self.too_many else self._by_outputs)

    @property
    def longest(self) -> int:
        """The longest row that any claim may be tried on."""
        limit, usual = self._model.max_length, self._effort(*self.device.longest)
        # A limit that is only a little further is worth reaching: faults gather at the very end.
        longest = limit if limit <= self._effort(usual, 2 * usual, usual) else usual
        while longest > 8 and not self.affords(1, longest):
            longest = 2 ** ((longest - 4).bit_length() - 1) + 3  # just past the edge below
        return max(longest, min(limit, 8))

    def cost(self, rows: int, length: int) -> float:
        return self.device.cost(min(self.size, self.device.largest), rows, length)

    def affords(self, rows: int, length: int) -> bool:
        return rows * length <= self.tokens and self.cost(rows, length) <= self._effort(*_A_CALL)

    def crossing(self, edge: int) -> int | None:
        """A row that is well past this length, if it can be afforded at the model's real size."""
        length = min(edge + max(edge // 8, 8) + 3, self._model.max_length)
        is_cheap = self.device.cost(self.size, 1, length) <= self._effort(*_ACROSS_AN_EDGE)
        return length if length <= self.longest or (is_cheap and length <= self.tokens) else None

    @cached_property
    def _by_outputs(self) -> int:
        return max(self._effort(*self.device.outputs) // self._width(), 32)


def size_of(model: Model) -> int:
    """The number of parameters, or a guess from the vocabulary."""
    modules = torch_modules(model.forward)
    weights = [weight for module in modules for weight in module.parameters()]
    known = count_so_far(weights or model.parameters)
    return known or model.vocab_size * (2500 if model.vocab_size >= 8000 else 100)


def size_with_logits(model: Model) -> int:
    """What a token costs, in parameters. A narrow model may spend most on its vocabulary."""
    return max(size_of(model), _PER_TOKEN * model.vocab_size)
