"""A run that can show, save and export itself."""

from pathlib import Path
from typing import TYPE_CHECKING, Self

from redkey_reports import ownership, stored, tables
from redkey_reports.files import Location
from redkey_reports.summary import summarise
from redkey_spec.errors import UsageError, suggest
from redkey_spec.results import Run

if TYPE_CHECKING:
    import pandas as pd


class Report(Run):
    """What `redkey.check` returns: `.ok`, `.results`, and every way to look at them."""

    @classmethod
    def load(cls, path: Location) -> Self:
        """Open a saved run: the JSON file, or a folder that `write` filled."""
        path = Path(path)
        return cls(**vars(stored.load(path / "run.json" if path.is_dir() else path)))

    def save(self, path: Location) -> None:
        """Write the run as JSON. Only an empty file or an unedited run is replaced."""
        ownership.require_ours(Path(path), ownership.RUN)
        stored.save(self, Path(path))

    def write(self, folder: Location) -> Path:
        """Write the page, Markdown, CSV tables, JUnit XML and JSON. Returns the page's path."""
        from redkey_reports.folder import names_for, require_free, write_folder

        require_free(Path(folder), names_for(self))
        return write_folder(self, Path(folder))

    def to_frame(self) -> "pd.DataFrame":
        """One row for each subject and claim."""
        return tables.results(self).to_frame()

    def statistics(self) -> "pd.DataFrame":
        """One row for each estimated rate, with its interval."""
        return tables.statistics(self).to_frame()

    def table(self, name: str) -> "pd.DataFrame":
        """`results`, `statistics`, `verdicts`, or one of `.tables`, such as `power`."""
        known = tables.every_table(self)
        if name not in known:
            raise UsageError(f"This run has no table {name!r}. {suggest(name, known)}")
        return known[name].to_frame()

    def __repr__(self) -> str:
        return summarise(self)

    def _repr_html_(self) -> str:
        from redkey_reports.page import to_notebook

        return to_notebook(self)
