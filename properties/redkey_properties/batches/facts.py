"""All that is known of some batches: what was declared, read off a tokenizer, or guessed."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, Self

from redkey_properties.batches import guesses
from redkey_properties.batches.objective import objective_of
from redkey_properties.batches.pairing import holds_pairs
from redkey_properties.batches.records import Record
from redkey_properties.batches.template import Reply, reply_of
from redkey_properties.batches.tokenizer import Tokenizer
from redkey_properties.subjects.base import Subject
from redkey_properties.subjects.batches import Batches
from redkey_spec.claims.chat import ends_of


@dataclass(frozen=True, eq=False, kw_only=True)
class Facts(Batches):
    """The subject with its gaps filled."""

    tokenizer: Tokenizer | None = None
    template: Reply | None = None  # how the tokenizer's chat template marks a reply
    guessed: Mapping[str, Any] = field(default_factory=dict)
    maybe_pairs: bool = False  # then the objective is not known

    def __post_init__(self) -> None:
        """What was declared has been checked already."""

    @classmethod
    def declared_by(cls, collator: Subject, objective: str | None) -> Self:
        shared = {each.name for each in fields(cls)} & {each.name for each in fields(collator)}
        return cls((), objective=objective, **{name: getattr(collator, name) for name in shared})

    @property
    def next_token(self) -> bool:
        return self.objective in ("clm", "preference")

    @cached_property
    def specials(self) -> list[int]:
        """The ids that a masker must spare."""
        ids = {self.cls_id, self.sep_id, self.pad_id, self.eos_id, *self.special_ids}
        return [token for token in ids if token is not None]


def facts_of(
    subject: Batches, tokenizer: Tokenizer | None, head: list[Record], loads_pairs: bool
) -> Facts:
    known = {each.name: getattr(subject, each.name) for each in fields(Batches)}
    guessed: dict[str, Any] = {}
    template = reply_of(tokenizer) if tokenizer else None
    has_replies = template is not None and any(
        ends_of(template.opening, record.inputs.ravel()).any() for record in head
    )
    aligned = all(record.aligned for record in head)

    def fill(**values: Any) -> dict[str, Any]:
        gaps = {key: v for key, v in values.items() if known[key] is None and v is not None}
        known.update(gaps)
        return gaps

    if any(record.names.get("labels") == "shift_labels" for record in head):
        known["shifts"] = True  # what is declared is about `labels`, which the loss then ignores
    if tokenizer:  # its mask token is no sign of the objective: many decoders have one
        fill(pad_id=tokenizer.special("pad"), eos_id=tokenizer.special("eos"))
    paired = _paired(subject, head, known["pad_id"], loads_pairs)
    if paired:
        guessed |= fill(objective="preference")
    elif paired is not None:
        if has_replies and aligned and all(record.decoder_inputs is None for record in head):
            guessed |= fill(objective="clm")
        guessed |= fill(objective=objective_of(Batches(**known), head))
    objective = known["objective"]
    if tokenizer:
        fill(bos_id=tokenizer.start_token(has_replies))
        if objective == "mlm":
            fill(**{f"{role}_id": tokenizer.special(role) for role in ("mask", "cls", "sep")})
            known["special_ids"] = [*subject.special_ids, *tokenizer.special_ids]

    masked, encoded = objective == "mlm" and aligned, objective in ("mlm", "seq2seq", "span")
    guessed |= fill(pad_id=guesses.pad_id(head, masked, encoded))
    if masked:
        cls_id, sep_id = guesses.boundaries(head, known["pad_id"])
        guessed |= fill(mask_id=guesses.mask_id(head), cls_id=cls_id, sep_id=sep_id)
        known["special_ids"] = [i for i in known["special_ids"] if i != known["mask_id"]]
        if not subject.whole_words and guesses.whole_words(head):
            known["whole_words"] = guessed["whole_words"] = True
    elif objective == "clm":
        guessed |= fill(shifts=guesses.shifts(head))
    elif objective == "preference":
        guessed |= fill(eos_id=guesses.reply_end(head))
    elif objective:
        pad_id, eos_id = guesses.target_ends(head, known["pad_id"])
        guessed |= fill(pad_id=pad_id, eos_id=eos_id)
    if objective == "clm":
        guessed |= fill(bos_id=guesses.paired_start(head, known["eos_id"]))
    order = sorted(guessed, key=list(known).index)
    known["tokenizer"] = tokenizer
    guessed = {key: guessed[key] for key in order}
    return Facts(**known, template=template, guessed=guessed, maybe_pairs=paired is None)


def _paired(
    subject: Batches, head: list[Record], pad_id: int | None, loads_pairs: bool
) -> bool | None:
    """Whether the objective is to be guessed as "preference". None if that can't be told."""
    if subject.objective or subject.scored or subject.mask_id is not None:
        return False
    return loads_pairs or holds_pairs(head, pad_id)
