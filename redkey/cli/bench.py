"""`redkey bench`: timings of the reference, of its peers, and of any subject."""

from functools import partial
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated

import typer

from redkey.cli._shared import JsonOption, ReportOption, complain, console, progress, save
from redkey_spec.errors import UsageError

if TYPE_CHECKING:
    from redkey_properties.benchmarks.work import Group
    from redkey_properties.subjects.base import Subject


def command(
    context: typer.Context,
    targets: Annotated[
        list[str] | None,
        typer.Argument(metavar="TARGET", help="Subjects to time, as for `redkey check`."),
    ] = None,
    against: Annotated[
        str | None,
        typer.Option(metavar="TARGET", help="Time a check of the targets against this original."),
    ] = None,
    checkpoint: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="Time the reference on this folder or hub name, beside the bare matrix "
            "products. Repeatable.",
        ),
    ] = None,
    peers: Annotated[
        bool,
        typer.Option(
            "--peers",
            help="Time each checkpoint under transformers too, and under onnxruntime if its "
            "folder has a model.onnx.",
        ),
    ] = False,
    growth: Annotated[
        bool,
        typer.Option("--growth", help="Add longer inputs, larger batches and uncached decoding."),
    ] = False,
    data: Annotated[
        bool,
        typer.Option("--data", help="Time masking, and the checks of a masker and of a stream."),
    ] = False,
    turns: Annotated[
        int, typer.Option(metavar="N", min=1, help="How often to time each, in alternation.")
    ] = 1,
    json: JsonOption = None,
    report: ReportOption = None,
) -> None:
    """Time the reference, the checks or your subjects. By default, on tiny models."""
    from redkey.api.environment import recorded
    from redkey.targets.loading import file_of
    from redkey_properties.adapters.server import require_no_secret
    from redkey_properties.benchmarks.groups import tiny_groups
    from redkey_properties.benchmarks.measure import measure
    from redkey_properties.benchmarks.summary import summarise
    from redkey_properties.benchmarks.work import Record
    from redkey_reports.destination import Destination
    from redkey_reports.measurements.speed import show

    named = [*(targets or []), *filter(None, [against])]
    require_no_secret(named)
    inputs = list(map(file_of, named))
    destination = Destination(json, report, ("benchmarks", "ratios", "notes"), inputs)
    groups = _groups(targets or [], against, checkpoint or [], peers, growth)
    if data:
        groups = [*_data_groups(Path(context.with_resource(TemporaryDirectory()))), *groups]
    groups = groups or tiny_groups()
    queue = [(turn, group) for turn in range(turns) for group in groups if group.paired or not turn]
    samples: list[Record] = []
    problems: dict[str, str] = {}  # the first group that each one stopped
    complete = True
    try:
        with progress() as bar:
            task = bar.add_task("", total=len(queue))
            for done, (turn, group) in enumerate(queue):
                bar.update(task, completed=done, description=group.title)
                found, problem = measure(group)
                samples += [sample | {"turn": turn} for sample in found]
                if problem:
                    problems.setdefault(problem, group.title)
    except KeyboardInterrupt:
        complete = False

    if samples:
        tables = summarise(samples)
        save(destination, recorded(tables=tables, complete=complete))  # before a pipe can close
        out = console()
        out.width = out.width if out.is_terminal else 200  # a log has no edge to fold at
        show(tables, out)
    for problem, title in problems.items():
        complain(f"{title} was not timed in full. {problem}")
    if problems or not complete:
        raise typer.Exit(2 if problems else 130)


def _groups(
    targets: list[str],
    against: str | None,
    checkpoints: list[str],
    peers: bool,
    growth: bool,
) -> list["Group"]:
    from redkey.targets.loading import load
    from redkey_impl.checkpoints.inventory import take_inventory
    from redkey_properties.adapters.hub import locate
    from redkey_properties.benchmarks import groups
    from redkey_properties.benchmarks.work import Side

    if peers and not checkpoints:
        raise UsageError("--peers needs a --checkpoint to compare on.")
    if peers and not (find_spec("torch") and find_spec("transformers")):
        raise UsageError('--peers needs transformers. In a clone of redkey: pip install ".[hf]"')
    if against is not None and not targets:
        raise UsageError("--against needs a TARGET to hold against it.")
    chosen = []
    for target in targets:
        if against is not None:
            side = Side("subject", f"{target} against {against}", partial(_held, target, against))
            chosen.append(groups.verdict_group(side, alone=True))
            continue
        side = Side("subject", target, partial(load, target))
        chosen += [*groups.call_groups(side, growth), groups.verdict_group(side)]
    for name in checkpoints:
        folder = locate(name).folder
        take_inventory(folder)  # refuses a damaged one before the long work
        chosen += groups.checkpoint_groups(name, folder, peers, growth)
        graph = next(filter(Path.exists, (folder / "model.onnx", folder / "onnx/model.onnx")), None)
        if peers and graph:
            side = Side("onnxruntime", name, partial(load, str(graph)))
            chosen += groups.call_groups(side, growth)
    return chosen


def _data_groups(folder: Path) -> list["Group"]:
    from redkey_properties.adapters.recorded.subject import recorded_batches
    from redkey_properties.benchmarks.objectives import data_groups, parquet_groups

    return [*data_groups(), *parquet_groups(folder, recorded_batches)]


def _held(target: str, original: str) -> list["Subject"]:
    """The target's models, each with its original."""
    from redkey.targets.loading import Loader, Loading, keep_active
    from redkey.targets.originals import (
        held_against,
        kind_compared,
        lack_of_models,
        with_companions,
    )

    loader = Loader(Loading())
    if lack := lack_of_models(found := loader.load(target)):
        raise lack
    held, refused = held_against(found, loader.original(original))
    if refused:
        raise UsageError(refused[target])
    return list(filter(kind_compared, keep_active(list(with_companions(held)))))
