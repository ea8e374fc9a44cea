"""Files that are written whole or not at all."""

import os
import tempfile
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from redkey_spec.errors import UsageError

Location = str | os.PathLike[str]


def require_writable(path: Location, *, folder: bool = False) -> None:
    """Refuse an output that could not be written, before long work. Nothing is left behind."""
    path = Path(path)
    with explaining(path):
        if path.exists() and path.is_dir() != folder:
            raise OSError("it is not a folder" if folder else "it is a folder")
        if not _is_stream(path):
            home = path.resolve() if folder else path.resolve().parent
            nearest = next(place for place in (home, *home.parents) if place.exists())
            tempfile.TemporaryFile(dir=nearest).close()


def write_whole(files: Mapping[Path, str]) -> None:
    """Write each text beside its file, and replace the files only once all are written."""
    drafts: dict[Path, Path] = {}
    with ExitStack() as cleanup:
        for path, text in files.items():
            require_writable(path)
            with explaining(path):
                draft = path
                if not _is_stream(path):
                    target = path.resolve()  # a link keeps pointing at its file
                    target.parent.mkdir(parents=True, exist_ok=True)
                    draft = drafts[target] = target.with_name(f".redkey-{uuid.uuid4().hex}")
                    cleanup.callback(draft.unlink, missing_ok=True)
                draft.write_text(text, encoding="utf-8", newline="")
        for target, draft in drafts.items():
            with explaining(target):
                draft.replace(target)


def _is_stream(path: Path) -> bool:
    """A pipe or a device, such as /dev/stdout, is written to and never replaced."""
    return path.is_fifo() or path.is_char_device()


@contextmanager
def explaining(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = error.strerror or error
        raise UsageError(f"Can't write {path}: {cause}. Choose another place.") from error
