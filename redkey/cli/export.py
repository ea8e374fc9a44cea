"""`redkey export`."""

from pathlib import Path
from typing import Annotated

import typer

from redkey.cli._shared import SeedOption, console
from redkey_spec.errors import UsageError


def command(
    family: Annotated[
        str,
        typer.Argument(metavar="FAMILY", help="Such as bert or t5, or any text model_type."),
    ],
    out: Annotated[Path, typer.Option(metavar="FOLDER", help="A new or empty folder.")],
    seed: SeedOption = 0,
) -> None:
    """Write the checkpoints that a port is checked on, with inputs and expected outputs."""
    from redkey_properties.ports.checkpoints.suites import suite_of
    from redkey_properties.ports.export import MANIFEST, export
    from redkey_properties.subjects.port import Port
    from redkey_reports.files import require_writable

    if seed < 0:
        raise UsageError(f"The seed must not be negative, but is {seed}.")
    require_writable(out, folder=True)
    if out.is_dir() and any(out.iterdir()):
        raise UsageError(f"{out} is not empty. Name a new folder, or remove this one first.")
    suite = suite_of(Port(lambda folder: None, family=family), seed)  # it is never loaded
    try:
        cases = export(suite, out)
    except OSError as error:
        raise UsageError(f"Can't write {out}: {error}. Choose another place.") from error
    console().print(f"Wrote {len(cases)} cases; {out / MANIFEST} lists them.")
