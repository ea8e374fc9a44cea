"""`redkey explain`: one sentence as BERT, GPT and T5 train on it."""

import re
from pathlib import Path
from typing import Annotated

import typer

from redkey.cli import _shared
from redkey_spec.errors import UsageError

CONTEXT_SETTINGS = {"ignore_unknown_options": True}  # a sentence may begin with a dash
_OPTION = re.compile(r"--?[A-Za-z][\w-]*(=.*)?")


def command(
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="SENTENCE", help='Words are split on spaces. The default is "red key .".'
        ),
    ] = None,
    hide: Annotated[
        str | None,
        typer.Option(
            metavar="WORD|N",
            help="The word to predict, or its position, counting from 1. The default is the "
            "span's first word.",
        ),
    ] = None,
    span: Annotated[
        str | None,
        typer.Option(
            metavar="WORDS|N-M",
            help="The words that T5 removes, or their first and last positions. The default is "
            "two words, from the hidden one or the first.",
        ),
    ] = None,
    report: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Write it as a page too: index.html.")
    ] = None,
) -> None:
    """Show what BERT, GPT and T5 are given of a sentence, what they predict, and from what."""
    from redkey_reports.explain.explanation import explain
    from redkey_reports.wording import printable
    from redkey_spec.contracts import SENTENCE

    for option in filter(_OPTION.fullmatch, words or []):
        raise UsageError(
            f"No such option: {option}. See `redkey explain --help`. "
            f'If it is a word, put a space before it: " {option}".'
        )
    explanation = explain(" ".join(words or SENTENCE), hide=hide, span=span)
    with _shared.cautions_shown():
        page = explanation.write(report) if report else None
    _shared.console().print(explanation)
    if page:
        print(f"\nReport: {printable(str(page))}")
