"""An experiment, stated on four axes that are kept apart."""

from collections.abc import Collection
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

from redkey_properties.lab.faults import FAULTS
from redkey_properties.lab.objectives import OBJECTIVES, TaskExample, examples
from redkey_properties.lab.tokenisers import TOKENISERS
from redkey_spec.errors import UsageError, suggest


class Architecture(NamedTuple):
    family: str
    layers: int  # in each stack
    interfaces: tuple[str, ...]
    pretraining: str  # the objective of the family's paper


ARCHITECTURES = {
    "encoder": Architecture("bert", 2, ("classifier", "fill-in", "generation"), "mlm"),
    "decoder": Architecture("gpt2", 2, ("classifier", "generation"), "next token"),
    "encoder-decoder": Architecture("t5", 1, ("generation",), "span"),
}
# How many training records each stage has: text is plentiful, and labelled records are few.
STAGES = {"pretraining": 8192, "fine-tuning": 512, "from scratch": 512}
MOST_STEPS = 1_000_000


@dataclass(frozen=True)
class Experiment:
    """One model to train. An architecture takes any objective with which it shares an interface."""

    architecture: str
    objective: str
    stage: str
    interface: str
    _: KW_ONLY
    steps: int = 500
    after: "Experiment | None" = None  # what is fine-tuned; by default, the paper's pretraining
    visibility: str = "causal"  # of a decoder's source; with "prefix" it is read both ways
    scored: str = "target"  # in training a decoder; with "all" its source is scored too
    tokeniser: str = "words"
    fault: str = "none"

    def __post_init__(self) -> None:
        self._require("architecture", ARCHITECTURES)
        self._require("objective", OBJECTIVES)
        self._require("stage", STAGES)
        self._require("interface", OBJECTIVES[self.objective].interfaces, self.objective)
        self._require("interface", ARCHITECTURES[self.architecture].interfaces, self.architecture)
        self._require("tokeniser", TOKENISERS)
        self._require("visibility", ("causal", "prefix"))
        self._require("scored", ("target", "all"))
        self._require("fault", FAULTS)
        if type(self.steps) is not int or not 1 <= self.steps <= MOST_STEPS:
            raise UsageError(f"steps must be from 1 to {MOST_STEPS:,}, not {self.steps!r}.")
        if not self.has_policy:
            for keyword in ("visibility", "scored", "fault"):
                self._require(
                    keyword, [getattr(Experiment, keyword)], "all but a generating decoder"
                )
        if self.visibility == "prefix":  # or each source token would be read by its own prediction
            self._require("scored", ["target"], "a two-way prefix")
            self._require("fault", ["none"], "a two-way prefix")
        if self.after is not None:
            if not isinstance(self.after, Experiment):
                raise UsageError(f"after must be an Experiment, not {self.after!r}.")
            self._require("stage", ["fine-tuning"], "what comes after another experiment")
            self._require("architecture", [self.after.architecture], "this pretrained model")
            self._require("tokeniser", [self.after.tokeniser], "this pretrained model")

    def _require(self, axis: str, choices: Collection[str], whose: str = "") -> None:
        if (value := getattr(self, axis)) not in list(choices):
            refusal = f"For {whose}, {axis}" if whose else axis
            raise UsageError(f"{refusal} can't be {value!r}. {suggest(str(value), choices)}")

    @property
    def design(self) -> str:
        """A name for tables: the axes, and whatever else departs from the usual."""
        unusual = {
            "two-way source": self.visibility == "prefix",
            "source scored": self.scored == "all",
            self.tokeniser: self.tokeniser != "words",
            self.fault: self.fault != "none",
        }
        axes = self.architecture, self.objective, self.stage, self.interface
        return ", ".join((*axes, *(name for name in unusual if unusual[name])))

    @property
    def has_policy(self) -> bool:
        """Whether source and target share a causal stack, so that their roles must be stated."""
        return self.architecture == "decoder" and self.interface == "generation"

    @property
    def reads_targets(self) -> bool:
        """Whether one pass shows a prediction the token that it is scored on."""
        two_way = self.architecture == "encoder" and self.interface == "generation"
        return two_way or FAULTS[self.fault].leaks

    @property
    def foundation(self) -> "Experiment | None":
        """The experiment whose weights this one starts from."""
        if self.stage != "fine-tuning":
            return None
        return self.after or pretraining(self.architecture, self.tokeniser)

    @property
    def training(self) -> list[TaskExample]:
        return examples(self.objective, self.tokeniser, STAGES[self.stage], held_out=False)

    @property
    def held_out(self) -> list[TaskExample]:
        return examples(self.objective, self.tokeniser, None, held_out=True)


def pretraining(architecture: str, tokeniser: str = "words") -> Experiment:
    """The pairing that the architecture's paper chose."""
    objective = ARCHITECTURES[architecture].pretraining
    interface = OBJECTIVES[objective].interfaces[0]
    return Experiment(architecture, objective, "pretraining", interface, tokeniser=tokeniser)
