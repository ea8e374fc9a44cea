"""`redkey spec`."""

import textwrap
from itertools import groupby
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from redkey_spec.claim import Claim


def command(
    claim: Annotated[
        str | None, typer.Argument(metavar="[CLAIM]", help="An id, a topic or a pattern.")
    ] = None,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print it as a page.")] = False,
) -> None:
    """Show the claims, their sources, and the figures that they compute."""
    from redkey_spec.claims import CLAIMS

    claims = CLAIMS.select([claim] if claim else [])
    print(as_markdown(claims) if markdown else "\n\n".join(map(_as_text, claims)))


def _details(claim: "Claim") -> list[str]:
    details = [f"Source: {claim.source}"]
    if claim.rests_on:
        details.append(f"Rests on: {', '.join(claim.rests_on)}")
    return details + [f"Variant {name}: {meaning}" for name, meaning in claim.variants.items()]


def _as_text(claim: "Claim") -> str:
    prose = (
        textwrap.fill(line, 96, subsequent_indent="  ")
        for line in (claim.statement, *_details(claim))
    )
    body = "\n".join([*prose, *(f"  {line}" for line in claim.figures())])
    return f"{claim.id}\n{textwrap.indent(body, '    ')}"


def as_markdown(claims: list["Claim"]) -> str:
    blocks = ["# The claims", "Generated from the spec by `redkey spec --markdown`."]
    for topic, group in groupby(claims, key=lambda claim: claim.topic):
        blocks.append(f"## {topic}")
        for claim in group:
            blocks.append(f"**`{claim.id}`** {claim.statement}")
            blocks.append("\n".join(f"- {line}" for line in _details(claim)))
            if figures := claim.figures():
                blocks.append("\n".join(["```text", *figures, "```"]))
    return "\n\n".join(blocks)
