"""`redkey spec`."""

import textwrap
from collections.abc import Iterator
from itertools import groupby
from typing import TYPE_CHECKING, Annotated

import typer

from redkey.cli._shared import PluginOption

if TYPE_CHECKING:
    from redkey_spec.claim import Claim

_WIDTH = 96  # 100 columns, less the indent under a claim's id
_NO_SOURCE = "The rule's source code can't be found."


def command(
    claim: Annotated[
        str | None,
        typer.Argument(
            metavar="CLAIM",
            help="An id, a topic or a pattern. The claims that it names show their rules' code.",
        ),
    ] = None,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print it as a page.")] = False,
    plugin: PluginOption = None,
) -> None:
    """Show the claims, their sources, their rules, and the figures that they compute."""
    from redkey.own.claims import in_force, registry_with
    from redkey.targets import plugins
    from redkey_reports.wording import printable

    plugins.load(plugin or [])
    claims = registry_with(in_force()).select([claim] if claim else [])
    write = as_markdown if markdown else as_text
    print(printable(write(claims, rules=bool(claim)), keep="\n\t"))


def as_text(claims: list["Claim"], rules: bool = False) -> str:
    blocks = []
    for claim in claims:
        lines = [_wrapped(line) for line in (claim.statement, *_details(claim, rules))]
        lines += (f"  {line}" for line in claim.figures())
        if rules:
            code, notes = _rule(claim)
            lines += ["", code] if code else []
            lines += ["", *map(_wrapped, notes)] if notes else []
        blocks.append(claim.id + "\n" + textwrap.indent("\n".join(lines), "    "))
    return "\n\n".join(blocks)


def as_markdown(claims: list["Claim"], rules: bool = False) -> str:
    blocks = [
        "# The claims",
        "Generated from the spec by `redkey spec --markdown`. "
        "`redkey spec CLAIM` also shows a rule's code.",
    ]
    for topic, group in groupby(claims, key=lambda claim: claim.topic):
        blocks.append(f"## {topic}")
        for claim in group:
            blocks.append(f"**`{claim.id}`** {claim.statement}")
            blocks.append("\n".join(f"- {line}" for line in _details(claim, rules)))
            blocks.append(_fenced("\n".join(claim.figures()), "text"))
            if rules:
                code, notes = _rule(claim)
                blocks += [_fenced(code, "py"), *notes]
    return "\n\n".join(filter(None, blocks))


def _details(claim: "Claim", rules: bool) -> Iterator[str]:
    if claim.source:
        yield f"Source: {claim.source}"
    if claim.rests_on:
        yield f"Rests on: {', '.join(claim.rests_on)}"
    if rules and claim.consults:
        yield f"Consults, to decide how it is tried: {', '.join(claim.consults)}"
    for name, meaning in claim.variants.items():
        yield f"Variant {name}: {meaning}"


def _rule(claim: "Claim") -> tuple[str, list[str]]:
    """The code, and notes on how to read it."""
    from redkey_reports.rules import listing

    found = listing(claim)
    return (found.code, found.notes) if found else ("", [_NO_SOURCE])


def _wrapped(line: str) -> str:
    return textwrap.fill(line, _WIDTH, subsequent_indent="  ")


def _fenced(code: str, language: str) -> str:
    fence = "```"
    while fence in code:
        fence += "`"
    return f"{fence}{language}\n{code}\n{fence}" if code else ""
