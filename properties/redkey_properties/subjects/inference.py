"""A torch model's arrays, vocabulary and length, where they can be read off without doubt."""

import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from redkey_properties.frameworks.lookups import Lookup, leaving_no_trace, lookups_during
from redkey_properties.frameworks.modules import device_of, device_type, torch_modules
from redkey_properties.subjects.base import Implied, Subject

# Ids that any vocabulary has, in orders that no positions have.
_IDS, _TARGET = [1, 0, 0, 1, 0, 1, 1], [0, 1, 1, 0, 1]
_LONGEST_TRIAL = 4096  # a longer row may take minutes, or all the memory
_CONFIGS = ("config", "cfg", "args", "params", "hparams")
_SETTINGS = {
    "vocab_size": ("vocab_size", "n_vocab"),
    "max_length": (
        *("block_size", "context_length", "max_position_embeddings", "max_seq_len"),
        *("max_seq_length", "n_ctx", "n_positions"),
    ),
}


class Inference(NamedTuple):
    """A value for a keyword, and what it was read from."""

    keyword: str
    value: Any  # None if the source may set one, but does not tell which
    source: str = ""
    doubt: str = ""  # why it can't settle the keyword alone

    def __str__(self) -> str:
        about = ", ".join(filter(None, (self.source, self.doubt)))
        if self.value is None:
            return f"an unknown one ({about})"
        return f"{self.keyword}={self.value!r}".replace("'", '"') + (f" ({about})" if about else "")


def infer(model: Subject, missing: Sequence[str]) -> tuple[Inference, ...]:
    """The missing keywords and what goes with them, or a refusal that lists the candidates."""
    asked = f"declare {' and '.join(f'{keyword}=' for keyword in missing)}"
    forward = vars(model)["forward"]
    if isinstance(forward, type):
        name = forward.__name__
        raise model.refusal(f"forward is the class {name}. Pass an instance: {name}(...).eval().")
    _ = model.extras  # refuses a signature that can't be called, which no size would mend
    modules = torch_modules(forward)
    if not modules:
        names = " and ".join(map(repr, missing))
        raise model.refusal(f"missing a value for {names}, which only a torch module can tell.")
    rows = [_IDS, _TARGET][: len(model.CALLS["forward"].given)]
    arrays, lookups = _first_call(model, rows, modules, asked)
    tokens = [lookup for lookup in lookups if lookup.taken in rows]
    others = [lookup for lookup in lookups if lookup.taken not in rows]
    found = {"vocab_size": _vocabularies(tokens, rows), "max_length": _lengths(others, rows)}

    readings = [Inference("arrays", arrays)] if isinstance(model.arrays, Implied) else []
    complaints = []
    for keyword in missing:
        candidates = list(dict.fromkeys([*found[keyword], *_stated(modules, keyword)]))
        if _rest_on_block_size(candidates) and not _refuses_more(model, candidates, arrays):
            doubt = "may be a block of attention, as no longer row was seen to be refused"
            candidates = [each._replace(doubt=each.doubt or doubt) for each in candidates]
        if reading := _beyond_doubt(candidates):
            readings.append(reading)
        elif candidates:
            listed = "; ".join(map(str, candidates))
            complaints.append(f"declare {keyword}=, which is in doubt. Candidates: {listed}.")
        else:
            complaints.append(f"declare {keyword}=, which no table or setting of the model tells.")
    model.require(not complaints, " Also ".join(complaints))
    if "vocab_size" in missing and not model.special_ids and vars(model)["pad_id"] is None:
        readings += _padding_ids(tokens)
    return tuple(readings)


def _first_call(
    model: Subject, rows: list[list[int]], modules: list[Any], asked: str
) -> tuple[str, list[Lookup]]:
    """The kind of arrays that `forward` takes, and what it looks up."""
    errors = []
    for arrays in ("torch", "numpy") if isinstance(model.arrays, Implied) else (model.arrays,):
        try:
            return arrays, lookups_during(lambda: _call(model, rows, arrays), modules)  # noqa: B023
        except Exception as error:
            errors.append(error)
    also = ', and arrays="torch"' if isinstance(model.arrays, Implied) else ""
    raised = f"{type(errors[0]).__name__}: {errors[0]!s:.200}"
    message = f"{asked}{also}. Nothing was read off, as a row of {len(_IDS)} ids raised {raised}"
    raise model.refusal(message) from errors[0]


def _call(model: Subject, rows: list[list[int]], arrays: str) -> None:
    forward, given = vars(model)["forward"], [np.array([row]) for row in rows]
    source, ids = given[0], given[-1]
    offered = {
        "source_keep": source >= 0,
        "keep": ids >= 0,
        "positions": np.arange(ids.size)[None],
        "segments": ids * 0,
        "documents": ids * 0,
    }
    if arrays == "torch":
        tensor, device = sys.modules["torch"].tensor, device_of(forward)
        given = [tensor(array, device=device) for array in given]
        offered = {name: tensor(array, device=device) for name, array in offered.items()}
    needed = (name for name, is_needed in model.extras["forward"].items() if is_needed)
    forward(*given, **{name: {**offered, "prefix": 0}[name] for name in needed})


def _vocabularies(tokens: list[Lookup], rows: list[list[int]]) -> Iterator[Inference]:
    """The tables that the ids index. A head says nothing: it may be padded, or not be there."""
    for lookup in tokens:
        alone = any(row not in [each.taken for each in tokens] for row in rows)
        doubt = "for only one of source and target" if alone else ""
        yield Inference("vocab_size", lookup.size, lookup.table.name, doubt)


def _lengths(lookups: list[Lookup], rows: list[list[int]]) -> Iterator[Inference]:
    """The tables that give one entry to each position, such as of embeddings or a causal mask."""
    for table, size, taken, is_embedding, _ in lookups:
        if any(len(taken) == len(row) for row in rows) and (np.diff(taken) == 1).all():
            if first := taken[0]:  # by design, or one row too far: only a setting tells which
                yield Inference("max_length", size - first, table.name, f"read from row {first}")
            elif size > len(taken):  # or else it was built for this call
                yield Inference("max_length", size, table.name, "" if table.saved else "may grow")
        elif is_embedding and len(set(taken)) > 1:
            yield Inference("max_length", None, table.name, "read in a way that may set a limit")


def _stated(modules: list[Any], keyword: str) -> Iterator[Inference]:
    for module in modules:
        holders = {"": module} | {
            f"{path}.{name}.".lstrip("."): vars(part)[name]
            for path, part in module.named_modules()
            for name in _CONFIGS
            if name in vars(part)
        }
        distinct = {id(holder): (path, holder) for path, holder in reversed(holders.items())}
        for path, holder in distinct.values():
            for key in _SETTINGS[keyword]:
                value = holder.get(key) if isinstance(holder, Mapping) else getattr(holder, key, 0)
                if type(value) is int and value > 0:
                    yield Inference(keyword, value, path + key)


def _rest_on_block_size(candidates: list[Inference]) -> bool:
    """Whether the firm ones all have that name, which a block of attention goes by as well."""
    names = {each.source.rpartition(".")[2] for each in candidates if not each.doubt}
    return names == {"block_size"}


def _refuses_more(model: Subject, candidates: list[Inference], arrays: str) -> bool:
    """Whether `forward` raises on a row that is one longer than the firm candidates allow."""
    forward = vars(model)["forward"]
    length = max(each.value for each in candidates if not each.doubt)
    # On a GPU, an index beyond a table's end spoils every later call.
    if length > _LONGEST_TRIAL or device_type(forward) != "cpu":
        return False
    rows = [np.resize(_IDS, length + 1).tolist()] * len(model.CALLS["forward"].given)
    try:
        with leaving_no_trace(torch_modules(forward)), warnings.catch_warnings(action="ignore"):
            _call(model, rows, arrays)
    except Exception:
        return True
    return False


def _beyond_doubt(candidates: list[Inference]) -> Inference | None:
    """The one value of the firm candidates, unless another candidate may be a lower limit."""
    firm = [candidate for candidate in candidates if not candidate.doubt]
    if len({candidate.value for candidate in firm}) != 1:
        return None
    return firm[0] if all((each.value or 0) >= firm[0].value for each in candidates) else None


def _padding_ids(tokens: list[Lookup]) -> list[Inference]:
    """A model may well hide its table's padding id, so that is no ordinary token."""
    padded = [lookup for lookup in tokens if lookup.padding_idx is not None]
    if not padded:
        return []
    ids = sorted({lookup.padding_idx or 0 for lookup in padded})
    return [Inference("special_ids", ids, f"the padding_idx of {padded[0].table.name}")]
