"""Which jobs make up a run of `redkey bench`."""

from pathlib import Path

from redkey_properties.benchmarks.measure import Call, Job

_SIDES = f"{__package__}.sides"
TINY = ("bert", "gpt2", "t5")


def _subjects(loader: str, source: str, works: list[str], model: str, side: str) -> Call:
    given = {"loader": loader, "source": source, "works": works, "model": model, "side": side}
    return f"{__package__}.cases:subject_cases", given


def _floor(source: str, works: list[str], model: str) -> Call:
    return f"{__package__}.floor:floor_cases", {"source": source, "works": works, "model": model}


def tiny_jobs() -> list[Job]:
    """Offline, and over in seconds."""
    works, reference = ["forward", "decoding", "growth"], f"{_SIDES}:reference"
    models = [_subjects(reference, name, works, f"tiny {name}", "reference") for name in TINY]
    floors = [_floor(name, works[:2], f"tiny {name}") for name in TINY]
    verdicts: list[Call] = [
        _subjects(reference, "gpt2", ["verdict"], "tiny gpt2", "reference"),
        _subjects(f"{reference}_masker", "", ["verdict"], "masker", "reference"),
        (f"{__package__}.ports:port_cases", {}),
    ]
    return [
        Job("tiny models", models, seconds=0.05),
        Job("their floor", floors, seconds=0.05),
        Job("the suite", verdicts),
    ]


def checkpoint_jobs(name: str, folder: Path, sides: list[str], growth: bool) -> list[Job]:
    """A checkpoint under the reference and the other `sides`, beside the floor."""
    source, works = str(folder.resolve()), ["forward", "decoding"]
    jobs = [Job(f"{name}: floor", [_floor(source, works, name)], paired=True)]
    starts = []
    for side in ("reference", *sides):
        loader = f"{_SIDES}:{side}"
        jobs += subject_jobs(loader, source, growth, name, side)
        given = {"loader": loader, "source": source, "model": name, "side": side}
        starts.append((f"{__package__}.start:start_cases", given))
    return [*jobs, Job(f"{name}: start", starts, paired=True)]


def subject_jobs(loader: str, source: str, growth: bool, model: str, side: str) -> list[Job]:
    """Whatever subjects the function named `loader` makes of `source`."""
    title = f"{model or source}: {side}"
    usual = _subjects(loader, source, ["forward", "decoding"], model, side)
    growing = Job(f"{title}, growth", [_subjects(loader, source, ["growth"], model, side)], 0.3)
    return [Job(title, [usual], paired=True), *[growing] * growth]


def verdict_job(loader: str, source: str, side: str) -> Job:
    return Job(f"{source}: the suite", [_subjects(loader, source, ["verdict"], "", side)])
