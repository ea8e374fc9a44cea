"""What the user asked for. The library, the command and pytest all start here."""

import json
import os
import shlex
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from redkey.api import expectations
from redkey.api.candidates import Candidate, Entry, Loaded, report_misfits
from redkey.api.devices import devices_of
from redkey.api.environment import recorded
from redkey.own.claims import OwnClaim, in_force, registry_with
from redkey.targets import naming, plugins
from redkey.targets.loading import EMPTY, Found, Loader, Loading, file_of, is_python
from redkey.targets.originals import held_against, kind_compared, lack_of_models, with_companions
from redkey.targets.python import as_subjects
from redkey.targets.seeding import seeded_loading
from redkey_properties.adapters.server import require_no_secret
from redkey_properties.engine.options import Options
from redkey_properties.frameworks.devices import torch_device
from redkey_properties.subjects.base import Subject
from redkey_properties.subjects.models import Model
from redkey_properties.subjects.operation import Operation
from redkey_properties.subjects.own_texts import OwnTexts, own_texts
from redkey_properties.subjects.text import Tokenizer
from redkey_reports.report import Report
from redkey_spec.claim import Claim, Registry
from redkey_spec.claims import CLAIMS
from redkey_spec.errors import Caution, UsageError
from redkey_spec.results import Result, Verdict

if TYPE_CHECKING:
    from redkey_properties.engine.runner import Watch

Subjects = (
    Subject | Iterable[Subject] | Callable[[], Subject | Iterable[Subject]] | str | os.PathLike[str]
)


Texts = Iterable[str | Sequence[str]] | os.PathLike[str] | None  # a string names a file


@dataclass(frozen=True)
class Request:
    options: Options
    expect: str | dict[str, str] | None = None  # the known failures: a file, or reasons by claim
    expect_text: str = ""  # that file's text, which can be parsed once all claims are known
    strict: bool = False
    loading: Loading = field(default_factory=Loading)
    plugins: Sequence[str] = ()
    against: Subjects | None = None  # the original of every model
    texts: OwnTexts = field(default_factory=OwnTexts)
    texts_file: str = ""  # from which they were read

    @classmethod
    def of(
        cls,
        seed: int,
        profile: str,
        claims: str | Iterable[str],
        expect: expectations.Source,
        device: str | None = None,
        texts: Texts = (),
        **rest: Any,
    ) -> Self:
        patterns = (claims,) if isinstance(claims, str) else tuple(claims)
        options = Options(seed, profile, patterns)
        rest["texts"] = own_texts(texts)
        rest["texts_file"] = os.fspath(texts) if isinstance(texts, str | os.PathLike) else ""
        if device is not None:  # which may be torch's own object
            rest["loading"] = replace(rest.get("loading", Loading()), device=str(device))
        if expect is None or isinstance(expect, Mapping):
            return cls(options, None if expect is None else dict(expect), **rest)
        return cls(options, os.fspath(expect), expectations.text_of(expect), **rest)

    def chooses(self, claim: Claim) -> bool:
        return any(map(claim.matches, self.options.claims or ["*"]))

    def load(self, given: Sequence[Subjects]) -> tuple[list[Candidate], dict[str, str]]:
        """Every subject, so that wrong use shows before long work, and why any target failed."""
        candidates, loaded = self.load_part(given, Loader(self.loading))
        report_misfits([loaded], loaded.unloaded)
        return candidates, loaded.unloaded

    def load_part(
        self,
        given: Sequence[Subjects],
        loader: Loader,
        builder: int | None = None,
        watch: "Watch" = nullcontext,
        announce: Callable[[str], None] = lambda target: None,
        lost: Mapping[str, str] | None = None,
    ) -> tuple[list[Candidate], Loaded]:
        """The `given` subjects, or else the reference's, of one `builder` or of all.

        Each target is announced before it loads. The `lost` ones have failed before, and say why.
        """
        items = [os.fspath(item) if isinstance(item, os.PathLike) else item for item in given]
        if any(isinstance(item, str) and not item.strip() for item in items):
            raise UsageError(EMPTY)
        require_no_secret([*items, self.against])
        plugins.load(self.plugins)
        if self.loading.device not in (None, "cpu"):
            torch_device(self.loading.device)  # so that one which is missing is refused at once
        # Only the user's code can define further claims. Without any, a mistyped id is refused
        # before a long download.
        ready_made = all(isinstance(item, str) and not is_python(item) for item in items)
        expected = self.expected(in_force()) if ready_made else {}
        unloaded = dict(lost or {})
        found = [] if items else loader.reference(builder)
        for item in items:
            if not isinstance(item, str):
                found += [Found(subject) for subject in as_subjects(item, "The argument")]
            elif item not in unloaded:
                announce(item)
                try:
                    with seeded_loading(self.options.seed, item, self.against is not None):
                        found += loader.load(item)
                except UsageError as error:
                    unloaded[item] = str(error)
        originals = partial(self._originals, loader, announce, unloaded)
        if self.against is not None and found:
            found, refused = held_against(found, originals(self.against, found))
            unloaded |= refused
        found = [_with_own_original(one, originals) for one in found]
        found = list(with_companions([self._with_texts(one) for one in found]))
        own = [*in_force(), *(claim for one in found for claim in one.claims)]
        try:
            expected = expected if ready_made else self.expected(own)
        except UsageError as error:  # a target that did not load may be the cause
            raise UsageError("\n".join([*unloaded.values(), str(error)])) from None
        candidates = self._candidates(found, expected, watch, bool(unloaded))
        files = [file_of(one.target) for one in found if one.target and one.scope]
        plugins.warn_of_conftests([Path(), *(file.parent for file in files)], own)
        misfits = self._misfits(found, own, candidates)
        return candidates, Loaded([candidate.entry for candidate in candidates], unloaded, misfits)

    def _with_texts(self, one: Found) -> Found:
        subject: Any = one.subject
        if not self.texts or not hasattr(subject, "texts"):
            return one
        return replace(one, subject=replace(subject, texts=[*subject.texts, *self.texts]))

    def _originals(
        self,
        loader: Loader,
        announce: Callable[[str], None],
        lost: Mapping[str, str],
        against: Subjects,
        found: Sequence[Found],
    ) -> list[Found]:
        if not isinstance(against, str | os.PathLike):
            return [Found(subject) for subject in as_subjects(against, "The original")]
        target = os.fspath(against)
        if not target.strip():
            raise UsageError(EMPTY)
        if target in lost:
            raise UsageError(lost[target])
        announce(target)
        with seeded_loading(self.options.seed, target, compared=True):
            kinds = {kind_compared(one.subject) for one in found} - {None}
            return (loader.tokenizer if kinds == {Tokenizer} else loader.original)(target)

    def expected(self, own: Iterable[OwnClaim]) -> expectations.Expectations:
        """The known failures. Refuses any pattern, theirs or a chosen one, that names no claim."""
        by_id = {claim.id: claim for claim in own}  # two targets may each use an id
        registry = Registry([*CLAIMS.values(), *by_id.values()])
        registry.select(self.options.claims)
        if isinstance(self.expect, str):
            return expectations.parse(self.expect_text, self.expect, registry)
        return expectations.read(self.expect, registry)

    def _candidates(
        self,
        found: list[Found],
        expected: expectations.Expectations,
        watch: "Watch",
        is_partial: bool,
    ) -> list[Candidate]:
        # These import Hypothesis, which the command needs only in its workers.
        from redkey.api.cautions import state_the_cost, warn_of_likely_mistakes
        from redkey_properties.engine.runner import SubjectRun

        listed = list(dict.fromkeys(heading for heading, _ in expected if heading))
        identities = [one.identity for one in found]
        names, headings = naming.names(identities), naming.headings(identities, listed, is_partial)
        candidates = []
        for one, name, its_headings in zip(found, names, headings, strict=True):
            reasons = expectations.reasons(expected, its_headings)
            registry = registry_with([*in_force(), *one.claims])
            # A pattern may name only another target's claims.
            chosen = [claim.id for claim in registry.values() if self.chooses(claim)]
            options = replace(self.options, claims=tuple(chosen))
            with one.active():
                warn_of_likely_mistakes(one.subject, name)
                subject_run = SubjectRun(one.subject, options, name, watch, set(reasons), registry)
            if claims := subject_run.claims if chosen else []:
                state_the_cost(one.subject, self.options.profile)
            statements = {c.id: (c.statement, c.source) for c in registry.values()}
            statements |= {c.id: (c.statement_for(one.subject), c.source) for c in claims}
            again = self._again(_targets_to_repeat(one, found, expected), self._device_for(one))
            ids, devices = tuple(claim.id for claim in claims), devices_of(one.subject)
            entry = Entry(name, one.identity, ids, reasons, again, statements, devices)
            candidates.append(Candidate(entry, subject_run, one.active))
        return candidates

    def _misfits(
        self, found: list[Found], own: Iterable[OwnClaim], candidates: list[Candidate]
    ) -> dict[str, UsageError | Caution]:
        misfits: dict[str, UsageError | Caution] = {}
        if self.against is not None and (lack := lack_of_models(found)):
            misfits["against"] = lack
        if self.loading.device not in (None, "cpu") and not any(map(self._has_checkpoint, found)):
            misfits["device"] = Caution(
                f"Nothing was moved to {self.loading.device}: that is for hf: targets and "
                "originals. Move a model of your own yourself, and give an Attention, an "
                "Operation or a Sampler `device=`."
            )
        if self.texts and not any(map(_reads_texts, found)):
            misfits["texts"] = Caution(
                "Your texts were not used: they are for a Tokenizer, a TextModel, a server, or a "
                "model that has an original and a tokenizer."
            )
        if not any(candidate.claims for candidate in candidates):
            chosen = ", ".join(self.options.claims)
            misfits["claims"] = UsageError(f"No claim in {chosen} is about this kind of subject.")
        used = {
            (c.id, c.origin.file)
            for candidate in candidates
            for c in candidate.claims
            if isinstance(c, OwnClaim)
        }
        for claim in filter(self.chooses, dict.fromkeys(own)):
            # An installed plugin's claims, like ours, are there for every kind of subject.
            if (claim.id, claim.origin.file) in used or plugins.from_entry_point(claim):
                continue
            kinds = " or ".join(kind.__name__ for kind in claim.kinds)
            unused = Caution(
                f"{claim.id} is not tried: it is about {kinds}, and met no such subject."
            )
            if claim in in_force():
                misfits[claim.id] = unused
            elif candidates:  # a target's own claim meets no other target's subjects
                warnings.warn(unused, stacklevel=2)
        return misfits

    def _has_checkpoint(self, one: Found) -> bool:
        """Whether it or its original is an `hf:` target."""
        return any(isinstance(t, str) and t.startswith("hf:") for t in (one.target, self.against))

    def _device_for(self, one: Found) -> str | None:
        """The one that was asked for; or else the accelerator, if it took that by default."""
        if self.loading.device is not None or not self._has_checkpoint(one):
            return self.loading.device
        return None if (kind := torch_device().type) == "cpu" else str(kind)

    def _again(self, given: list[str] | None, device: str | None) -> tuple[str, str]:
        """The command or call that repeats a claim: the text before its id, and after."""
        seed, profile = self.options.seed, self.options.profile
        needed = plugins.to_repeat()
        original = os.fspath(self.against) if isinstance(self.against, str | os.PathLike) else None
        in_code = isinstance(self.expect, dict) or (self.against is not None and not original)
        if given is None or needed is None or in_code or (self.texts and not self.texts_file):
            keywords: dict[str, Any] = {"seed": seed}
            if profile != "default":
                keywords["profile"] = profile
            if self.expect:
                keywords["expect"] = self.expect
            if device:
                keywords["device"] = device
            arguments = "".join(f"{t!r}, " for t in given) if given is not None else "subject, "
            rest = ", ".join(f"{keyword}={value!r}" for keyword, value in keywords.items())
            if self.against is not None:
                rest += f", against={original!r}" if original else ", against=original"
            if self.texts:
                rest += f", texts={self.texts_file!r}" if self.texts_file else ", texts=texts"
            return f"redkey.check({arguments}claims='", f"', {rest})"
        words = ["--seed", str(seed)]
        if profile != "default":
            words += ["--profile", profile]
        if isinstance(self.expect, str):
            words += ["--expect", self.expect]
        if original:
            words += ["--against", original]
        if self.texts_file:
            words += ["--texts", self.texts_file]
        if device:
            words += ["--device", device]
        for plugin in needed:
            words += ["--plugin", plugin]
        if self.loading.tiny:
            words.append("--tiny")
        if self.loading.trust_code:
            words.append("--trust-code")
        if self.loading.timeout != Loading.timeout:
            words += ["--timeout", f"{self.loading.timeout:g}"]
        for keyword, value in self.loading.declared.items():
            words += ["--declare", f"{keyword}={json.dumps(value)}"]
        return f"{shlex.join(['redkey', 'check', *given])} --claim ", f" {shlex.join(words)}"

    def report(
        self,
        subjects: Iterable[str],
        results: Iterable[Result],
        entries: Iterable[Entry] = (),
        **fields: Any,
    ) -> Report:
        """`subjects` are the names of those whose claims have all been settled."""
        results = tuple(results)
        tried = {result.subject for result in results if result.verdict is not Verdict.SKIPPED}
        return recorded(
            entries,
            results=results,
            seed=self.options.seed,
            profile=self.options.profile,
            strict=self.strict,
            untried=tuple(name for name in subjects if self.options.claims and name not in tried),
            **fields,
        )


def _with_own_original(
    one: Found, originals: Callable[[Subjects, Sequence[Found]], list[Found]]
) -> Found:
    """A subject may name its own. An operation's plain function is no target."""
    named = getattr(one.subject, "against", None)
    if named is None or isinstance(named, Model) or isinstance(one.subject, Operation):
        return one
    held, refused = held_against([one], originals(named, [one]))
    if refused:
        raise UsageError("\n".join(refused.values()))
    return held[0]


def _reads_texts(one: Found) -> bool:
    if isinstance(model := one.subject, Model):
        return bool(model.against and (model.tokenize or model.against.tokenize))
    return hasattr(model, "texts")


def _targets_to_repeat(
    one: Found, found: list[Found], expected: expectations.Expectations
) -> list[str] | None:
    """The subject's own target, and any that a heading or a claim in `expected` may refer to."""
    if one.target is None:
        return None
    shared = {one.subject.name, one.variable} & {h.partition(" #")[0] for h, _ in expected if h}
    foreign = {claim_id for _, claim_id in expected} - {claim.id for claim in one.claims}
    needed = [
        each
        for each in found
        if each is one
        or shared & {each.subject.name, each.variable}
        or foreign & {claim.id for claim in each.claims}
    ]
    return list(dict.fromkeys(each.target for each in needed if each.target))
