"""Where a command or pytest saves its run."""

import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from redkey_reports import ownership, stored
from redkey_spec.errors import UsageError
from redkey_spec.results import Run

_UNDER_WAY = "It is still running, or it was killed."


@dataclass(frozen=True)
class Destination:
    """Make it before the work: it refuses a place that is not free."""

    json: Path | None
    folder: Path | None
    tables: Sequence[str]  # the names of those that the run may have
    inputs: Sequence[Path] = ()  # what the command reads

    def __post_init__(self) -> None:
        places = []
        if self.folder:
            from redkey_reports.folder import file_names, require_free

            names = file_names(self.tables)
            require_free(self.folder, names)
            places = [self.folder / name for name in names]
        if self.json:
            taken = [
                place for place in (self.folder, *places) if place and place.name != "run.json"
            ]
            if self.json.resolve() in map(Path.resolve, taken):
                raise UsageError(f"--json and --report would both write {self.json}.")
            places.append(self.json)
        for place in filter(os.path.isfile, places):
            if any(place.samefile(read) for read in filter(os.path.isfile, self.inputs)):
                raise UsageError(f"{place} is an input of this run. Save the run elsewhere.")
        if self.json:
            ownership.require_ours(self.json, ownership.RUN)

    def begin(self, run: Run) -> None:
        """Put a run that has no results yet in place of an earlier one.

        A process that is killed can write nothing, and the earlier verdict would pass for its own.
        """
        run = replace(run, complete=False, stopped=_UNDER_WAY)
        with warnings.catch_warnings(action="ignore", category=ownership.Edited):  # `save` tells
            if self.folder:
                from redkey_reports.folder import holds_report, write_folder

                if holds_report(self.folder):
                    write_folder(run, self.folder)
            if self.json and ownership.has_contents(self.json):
                stored.save(run, self.json)

    def save(self, run: Run) -> Path | None:
        """Returns the page's path, if there is a folder."""
        try:
            if not self.folder:
                return None
            from redkey_reports.folder import write_folder

            return write_folder(run, self.folder)
        finally:
            if self.json:
                stored.save(run, self.json)
