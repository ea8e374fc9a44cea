"""`redkey check`."""

import json
from contextlib import closing
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from redkey.cli import _shared
from redkey_spec.errors import Caution, Notice, UsageError

if TYPE_CHECKING:
    from redkey.api.request import Request
    from redkey.workers.parts import Gathered
    from redkey_reports.terminal import Display


def command(
    targets: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="TARGET",
            help="file.py:name, package.module:name, hf:NAME, ref:NAME, exec:COMMAND, model.onnx, "
            "model.gguf, tokenizer.json, a server's URL, a CTranslate2 folder or a file of "
            "batches. With none, the built-in reference.",
        ),
    ] = None,
    against: Annotated[
        str | None,
        typer.Option(metavar="TARGET", help="The original, whose numbers the models should give."),
    ] = None,
    texts: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Your own texts, one a line or as JSON Lines (.jsonl)."),
    ] = None,
    json_file: _shared.JsonOption = None,
    report: _shared.ReportOption = None,
    seed: _shared.SeedOption = 0,
    profile: _shared.ProfileOption = "default",
    claim: Annotated[
        list[str] | None,
        typer.Option(metavar="PATTERN", help="Only this claim, topic or pattern. Repeatable."),
    ] = None,
    expect: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Known failures: a claim and a reason a line."),
    ] = None,
    plugin: _shared.PluginOption = None,
    jobs: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=1, help="Targets to check at once; by default one a core, up to 4."
        ),
    ] = None,
    timeout: Annotated[
        float, typer.Option(metavar="SECONDS", help="The longest that one call may take.")
    ] = 120,
    strict: Annotated[bool, typer.Option("--strict", help="Fail on inconclusive too.")] = False,
    declare: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=VALUE", help="A subject's keyword, such as precision=int8."),
    ] = None,
    tiny: Annotated[
        bool, typer.Option("--tiny", help="Check a tiny copy of an hf: architecture.")
    ] = False,
    trust_code: Annotated[
        bool, typer.Option("--trust-code", help="Let an hf: checkpoint run its own code.")
    ] = False,
    device: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="Where hf: targets and originals run; by default torch's accelerator, if any.",
        ),
    ] = None,
    verbose: Annotated[
        bool, typer.Option("--verbose", "-v", help="Show every result in full, skips too.")
    ] = False,
) -> None:
    """Try the claims on your subjects. Exit status: 0 conforms, 1 does not, 2 wrong use."""
    from redkey.api.request import Request
    from redkey.targets.loading import Loading, file_of
    from redkey.workers.parts import Gathered, split
    from redkey_properties.adapters.server import require_no_secret
    from redkey_reports import terminal
    from redkey_reports.destination import Destination

    _shared.require_timeout(timeout)
    loading = Loading(dict(map(_declaration, declare or [])), tiny, trust_code, timeout)
    plugins = plugin or []
    choices = {"strict": strict, "loading": loading, "plugins": plugins, "against": against}
    request = Request.of(seed, profile, claim or [], expect, device, texts, **choices)
    read = [*(targets or []), *plugins, *filter(None, [against])]
    require_no_secret(read)
    inputs = [*map(file_of, read), *filter(None, [expect, texts])]
    tables = ["results", "statistics", *(["verdicts"] if len(targets or []) > 1 else [])]
    destination = Destination(json_file, report, tables, inputs)

    found = Gathered(targets or [], split(request, targets or []))
    display = terminal.Display(_shared.console(), verbose, len({*found.targets}))
    ending: BaseException | None = None
    _shared.interrupt_when_cancelled()
    _shared.begin(destination, found.report(request, KeyboardInterrupt()))  # none is finished
    try:
        _gather(request, jobs, found, display)
    except (KeyboardInterrupt, Exception) as error:
        ending = error
    run = found.report(request, ending)
    if isinstance(ending, Exception) and not found.settled:  # there is nothing to show but that
        _shared.save(destination, run)
        raise ending
    try:
        display.finish(run)
    finally:  # a closed pipe must not lose the run
        _shared.save(destination, run)
    for message in found.unloaded.values():
        _shared.complain(message)
    if isinstance(ending, Exception):
        raise ending
    raise typer.Exit(130 if ending else 2 if run.unloaded else 0 if run.ok else 1)


def _gather(request: "Request", jobs: int | None, found: "Gathered", display: "Display") -> None:
    from redkey.api.candidates import Loaded
    from redkey.workers.jobs import run_parts
    from redkey_reports.wording import printable
    from redkey_spec.results import Result

    unheard = set(range(len(found.parts)))
    claims = done = 0
    complain_once = cache(_shared.complain)  # each worker warns for itself
    with _shared.progress() as bar, closing(run_parts(request, found.parts, jobs)) as events:
        task = bar.add_task("loading", total=None)
        for part, event in events:
            if isinstance(event, Caution):
                complain_once(f"{'note' if isinstance(event, Notice) else 'warning'}: {event}")
                continue
            found.add(part, event)
            if unheard and not (unheard := unheard - {part}):
                with _shared.cautions_shown():
                    found.review()
            if isinstance(event, Loaded):
                claims += sum(len(entry.claims) for entry in event.entries)
                # Parts that have not loaded yet are taken to be like the others.
                bar.update(task, total=claims * len(found.parts) // len(found.loaded))
            elif isinstance(event, Result):
                done += 1
                step = printable(f"{event.subject} {event.claim}")
                bar.update(task, completed=min(done, claims), description=step)
                if event.alarming:
                    with _shared.hidden(bar):
                        display.add(event)


def _declaration(text: str) -> tuple[str, Any]:
    keyword, equals, value = text.partition("=")
    if not equals:
        raise UsageError(f"--declare takes KEY=VALUE, such as pad_id=0, not {text!r}.")
    try:
        return keyword.strip(), json.loads(value)
    except (ValueError, RecursionError):
        return keyword.strip(), value
