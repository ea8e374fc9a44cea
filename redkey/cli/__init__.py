"""The `redkey` command. Each public module here is one subcommand."""

import io
import pkgutil
import sys
from importlib import import_module
from typing import Annotated

import typer

from redkey_spec.errors import UsageError


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"redkey {version('redkey')}")
        raise typer.Exit


def _front(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_show_version)
    ] = False,
) -> None:
    """Check BERT, GPT and T5 implementations against their published claims."""


def build() -> typer.Typer:
    app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
    app.callback()(_front)
    for module in pkgutil.iter_modules(__path__):
        if not module.name.startswith("_"):
            found = import_module(f"{__name__}.{module.name}")
            settings = getattr(found, "CONTEXT_SETTINGS", None)
            app.command(module.name, context_settings=settings)(found.command)
    return app


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name may lie outside a pipe's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        build()(prog_name="redkey")
    except UsageError as error:
        from redkey.cli._shared import complain

        complain(str(error))
        sys.exit(2)
