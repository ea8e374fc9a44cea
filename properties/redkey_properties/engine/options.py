"""What the user may choose about a run."""

from dataclasses import dataclass

from redkey_spec.errors import UsageError, suggest

PROFILES = ("quick", "default", "thorough")


@dataclass(frozen=True)
class Options:
    seed: int = 0
    profile: str = "default"
    claims: tuple[str, ...] = ()  # ids, topics or patterns; none means all

    def __post_init__(self) -> None:
        if self.profile not in PROFILES:
            advice = suggest(str(self.profile), PROFILES)
            raise UsageError(f"There is no profile {self.profile!r}. {advice}")
        if not isinstance(self.seed, int):
            raise UsageError(f"The seed must be a whole number, not {self.seed!r}.")
