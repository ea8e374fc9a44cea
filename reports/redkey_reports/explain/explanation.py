"""An explanation that can show and save itself."""

import shutil
from pathlib import Path

from rich.text import Text

from redkey_reports import ownership, page
from redkey_reports.explain import objectives, terminal
from redkey_reports.explain.choice import Choice, Selector, choose
from redkey_reports.files import Location, require_writable, write_whole
from redkey_reports.text import WIDTH
from redkey_spec.contracts import SENTENCE
from redkey_spec.errors import UsageError

_OPENING = r'\s*<!doctype html>\s*<html lang="en" class="explanation">'


def explain(
    sentence: str = " ".join(SENTENCE),
    *,
    hide: str | int | None = None,
    span: Selector | None = None,
) -> "Explanation":
    """What BERT, GPT and T5 are given of a sentence, what they predict, and from what.

    Words are split on spaces, and positions count from 1. `hide` is the word to predict, or its
    position. `span` is what T5 removes: words, a position, or a first and a last position.
    """
    return Explanation(choose(sentence, hide, span))


class Explanation:
    """What `redkey.explain` returns. `.objectives` has the keys "BERT", "GPT" and "T5"."""

    def __init__(self, choice: Choice) -> None:
        self.choice = choice
        self.objectives = objectives.objectives(choice)

    def write(self, folder: Location) -> Path:
        """Write the page, and return its path. It replaces only an unedited explanation."""
        require_writable(folder, folder=True)
        path = Path(folder, "index.html")
        ours = ownership.opens_with(path, ownership.OPENINGS[path.name])
        if ours and not ownership.opens_with(path, _OPENING):
            raise UsageError(f"{path} is the report of a run. Choose another folder.")
        ownership.require_ours(path, _OPENING)
        ownership.set_aside_unsealed(path, _OPENING)
        path, text = ownership.free_place(path), self._page()
        write_whole({path: ownership.sealed_page(text, {(path.name, ownership.digest(text))})})
        return path

    def __rich__(self) -> Text:
        width = min(shutil.get_terminal_size((WIDTH, 0)).columns, WIDTH)
        return terminal.render(self.choice, self.objectives, width)

    def __repr__(self) -> str:
        return self.__rich__().plain

    def _repr_html_(self) -> str:
        return page.framed(self._page())

    def _page(self) -> str:
        template = page.environment().get_template("explanation.html")
        return template.render(choice=self.choice, three=self.objectives, objectives=objectives)
