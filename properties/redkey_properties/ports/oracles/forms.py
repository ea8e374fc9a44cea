"""The forms of one config.json. They say the same, and so a port must read them alike."""

import json
from collections.abc import Callable, Iterable, Mapping
from copy import deepcopy
from enum import Enum
from typing import Any, NamedTuple

Settings = dict[str, Any]
# For each key, its new value. A key of a sub-configuration has dots.
Edits = Mapping[str, Any]

AS_5_WRITES, AS_4_WROTE = "as transformers 5 writes it", "as transformers 4 wrote it"
DEFAULTS, NULLS = "with defaults left out", "with nulls"


class Gone(Enum):
    ABSENT = "absent"  # from its place, as the file says the same in other words
    LEFT_OUT = "left out"  # from the rotary parameters too, so that its default counts


class Form(NamedTuple):
    about: str  # completes "config.json ..."
    edits: Edits
    whole: bool = False  # whether files are published with all of its edits or none

    def removes(self, key: str) -> bool:
        return isinstance(self.edits[key], Gone)

    @property
    def words(self) -> str:
        """Its edits, one by one."""
        return " and ".join(
            f"`{key}` {value.value if self.removes(key) else f'= {json.dumps(value)}'}"
            for key, value in sorted(self.edits.items())
        )


def edited(settings: Settings, edits: Edits) -> Settings:
    settings = deepcopy(settings)
    for path, value in edits.items():
        owner, key = owner_of(settings, path)
        if value is Gone.LEFT_OUT:
            _leave_out(owner, key)
        elif value is Gone.ABSENT:
            owner.pop(key, None)
        else:
            owner[key] = deepcopy(value)
    return settings


def owner_of(settings: Settings, path: str) -> tuple[Settings, str]:
    *outer, key = path.split(".")
    for name in outer:
        settings = settings[name]
    return settings, key


def _leave_out(owner: Settings, key: str) -> None:
    owner.pop(key, None)
    for name, inner in owner.items():
        if isinstance(inner, dict) and name.startswith(("rope_", "full_", "sliding_")):
            _leave_out(inner, key)


def as_written(about: str, own: Settings, written: Settings) -> Form:
    """The form in which `own` becomes `written`."""
    changed = {key: value for key, value in written.items() if own.get(key, ...) != value}
    return Form(about, changed | {key: Gone.ABSENT for key in own if key not in written}, True)


def thinned(
    own: Settings, optional: Iterable[str], nullable: Iterable[str], read: Callable[[Settings], Any]
) -> list[Form]:
    """With as many of these keys left out, and null, as leave the meaning that `read` gives."""
    meaning = read(own)

    def harmless(edits: Edits) -> bool:
        try:
            return bool(read(edited(own, edits)) == meaning)
        except Exception:  # each reader refuses in its own way
            return False

    def most(keys: Iterable[str], value: Any) -> Edits:
        edits: Settings = {}
        for key in keys:  # alone too, since a port that refuses some is given the rest
            alone = {key: value}
            if edited(own, alone) != own and harmless(alone) and harmless(edits | alone):
                edits |= alone
        return edits

    return [
        Form(DEFAULTS, most(optional, Gone.LEFT_OUT)),
        Form(NULLS, most(nullable, None)),
    ]
