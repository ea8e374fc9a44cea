"""The `redkey` command. Each public module here is one subcommand, listed in `_GROUPS`."""

import io
import sys
from importlib import import_module
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from redkey_spec.errors import UsageError

# As --help lists them.
_GROUPS = {
    "Check": ("check", "report"),
    "Learn": ("spec", "explain", "lab"),
    "Use the reference": ("run", "count", "export"),
    "Measure": ("power", "survey", "bench"),
}


def _with_bare_flags(params: list[Any]) -> list[Any]:
    """Newer releases of Typer put `<bool>` after a flag, as if it took a value."""
    for param in params:
        if getattr(param, "is_flag", False):
            param.metavar = ""
    return params


class _Command(TyperCommand):
    def get_params(self, ctx: Any) -> list[Any]:  # which include --help
        return _with_bare_flags(super().get_params(ctx))


class _Group(TyperGroup):
    def get_params(self, ctx: Any) -> list[Any]:
        return _with_bare_flags(super().get_params(ctx))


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
    app = typer.Typer(
        cls=_Group, add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False
    )
    app.callback()(_front)
    for group, names in _GROUPS.items():
        for name in names:
            found = import_module(f"{__name__}.{name}")
            settings = getattr(found, "CONTEXT_SETTINGS", None)
            register = app.command(
                name, cls=_Command, context_settings=settings, rich_help_panel=group
            )
            register(found.command)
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
