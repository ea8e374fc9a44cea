"""The files of one split, as one run of rows or batches."""

import re
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import accumulate, pairwise
from os.path import commonpath
from pathlib import Path

from redkey_properties.adapters.recorded import arrow, json_rows
from redkey_properties.adapters.recorded.arrays import Arrays
from redkey_properties.adapters.recorded.values import Naming, Reader
from redkey_properties.batches.columns import Columns, column_names, columns, grouped, only_ids
from redkey_properties.batches.indexed import Indexed, Runs
from redkey_spec.errors import UsageError

_READERS: dict[str, Callable[[Path, Naming], Reader]] = {
    ".jsonl": json_rows.Lines,
    ".ndjson": json_rows.Lines,
    ".json": json_rows.lines_or_array,
    ".npz": Arrays,
    ".parquet": arrow.Parquet,
    ".arrow": arrow.Arrow,
    ".feather": arrow.Arrow,
}
SUFFIXES = (*_READERS, ".npy", ".jsonl.gz", ".ndjson.gz", ".json.gz")
_COLUMN = re.compile(  # in a file's name, the longest first
    rf"(?<![a-z])({'|'.join(sorted(column_names(), key=len, reverse=True))})(?![a-z])"
)


def suffix_of(file: Path) -> str:
    return Path(file.name.lower().removesuffix(".gz")).suffix


class Recording(Indexed):
    def __init__(self, files: Sequence[Path], without_labels: bool = False) -> None:
        """`without_labels` reads the ids alone, as is done anyway of a lone .npy."""
        arrays = _by_shard([file for file in files if suffix_of(file) == ".npy"])
        self.only_ids = without_labels or (bool(arrays) and max(map(len, arrays)) == 1)
        naming = only_ids if self.only_ids else columns
        self._readers: dict[Path, Reader] = {}
        for shard in arrays:
            first = next(iter(shard.values()))
            self._readers[first] = Arrays(
                first, naming, shard if len(shard) > 1 else {"inputs": first}
            )
        for file in () if arrays else files:
            with _naming_errors(file):
                self._readers[file] = _READERS.get(suffix_of(file), arrow.Arrow)(file, naming)

    def __iter__(self) -> Iterator[Columns]:
        return (batch for *_, batch in grouped(enumerate(self.take([range(len(self))]))))

    def __len__(self) -> int:
        return self._starts[-1]

    def is_empty(self) -> bool:
        """It reads the first item, and so refuses files of the wrong kind at once."""
        for file, reader in self._readers.items():
            with _naming_errors(file):
                if next(reader.take([range(1)]), None):
                    return False
        return True

    def take(self, runs: Runs) -> Iterator[Columns]:
        spans = pairwise(self._starts)
        for (file, reader), (start, end) in zip(self._readers.items(), spans, strict=True):
            own = (range(max(run.start, start) - start, min(run.stop, end) - start) for run in runs)
            if wanted := list(filter(None, own)):
                with _naming_errors(file):
                    yield from reader.take(wanted)

    def files(self) -> list[tuple[int, str]]:
        if len(self._readers) < 2:
            return []
        folder, spans = commonpath(list(self._readers)), pairwise(self._starts)
        named = zip(self._readers, spans, strict=True)
        return [
            (start, str(file.relative_to(folder))) for file, (start, end) in named if end > start
        ]

    @cached_property
    def _starts(self) -> list[int]:
        counts = []
        for file, reader in self._readers.items():
            with _naming_errors(file):
                counts.append(reader.count())
        return list(accumulate(counts, initial=0))


def _by_shard(files: list[Path]) -> list[dict[str, Path]]:
    """Arrays whose names differ only in a column's, as 0_x.npy and 0_y.npy do, belong together."""
    shards: dict[tuple[Path, str], dict[str, Path]] = defaultdict(dict)
    for file in files:
        stem = file.stem.lower()
        column = max(_COLUMN.findall(stem), key=len, default="")
        shards[file.parent, stem.replace(column, "")][column] = file
    return list(shards.values())


@contextmanager
def _naming_errors(file: Path) -> Iterator[None]:
    try:
        yield
    except UnicodeError:
        raise UsageError(f"{file} is not UTF-8 text. Save it as that.") from None
    except (OSError, EOFError, ValueError, zlib.error, zipfile.BadZipFile) as error:
        cause = getattr(error, "strerror", None) or error
        raise UsageError(f"Can't read {file}: {cause}") from None
