"""What a port's pass says, and when it is a variant, a doubt or a skip instead."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from redkey_properties.engine.findings import Finding, inconclusive, passed, skipped, variant
from redkey_properties.inside.looking import UNMATCHED
from redkey_properties.ports.harness.caller import PortCaller, Refusal
from redkey_properties.ports.harness.comparison import Comparison
from redkey_properties.ports.harness.extremes import AtExtremes
from redkey_properties.ports.harness.inside import InsidePort
from redkey_properties.ports.harness.vocabulary import EveryId
from redkey_properties.ports.oracles.oracle import real_tokens

ONE_CONFIGURATION = "The port takes one configuration. Leave out `config=` and `checkpoint=`."


def listed(comparisons: Iterable[Comparison]) -> str:
    return "; ".join(dict.fromkeys(comparison.checkpoint.about for comparison in comparisons))


def of_values(port: PortCaller, held: Finding) -> Finding:
    comparisons = port.comparisons(port.tried)
    planned = [each for each in comparisons if each.checkpoint.name != "drawn"]
    finding = _how_close(port, comparisons, held.message, _unresolved(planned))
    if port.ordinary.outline.head_width and not comparisons[0].expected.logits:
        return replace(finding, coverage="It returns hidden states, so its head was not compared.")
    return finding


def of_ids(port: EveryId, held: Finding) -> Finding:
    if any(comparison.blind for comparison in port.comparisons(port.tried)):
        return replace(held, coverage=f"Rounding to {port.precision} could hide a wrong id.")
    return replace(held, message="Special and ordinary ids agree too.", coverage=port.coverage)


def of_modules(port: InsidePort, held: Finding) -> Finding:
    if not port.tried:
        return held
    return replace(held, message=port.inside.agreement(port.ordinary.outline.depth) or UNMATCHED)


def of_options(port: PortCaller, held: Finding) -> Finding:
    """An option is covered only if a port that ignored it could not have given these outputs."""

    def shows(comparison: Comparison) -> bool:
        ignored = comparison.checkpoint.ignored
        return not comparison.blind and (not ignored or comparison.rules_out(ignored))

    refused = port.refusals
    taken = [c for c in port.tried if all(c.checkpoint is not r.checkpoint for r in refused)]
    moved = port.comparisons(case for case in taken if not case.checkpoint.is_for_its_form)
    remarks = [held.message, _forms_taken(port.comparisons(taken))]
    if port.subject.config is not None:
        return skipped(_joined(ONE_CONFIGURATION, *remarks))
    covered = list(filter(shows, moved))
    if unseen := [comparison for comparison in moved if comparison not in covered]:
        why = f"as ignoring it would not show in {port.precision}"
        remarks.append(f"Not covered, {why}: {listed(unseen)}.")
    if refused:
        about = "; ".join(dict.fromkeys(map(_refused, refused)))
        remarks.append(f"The port raised on: {about}. {refused[0].finding.message}")
    if not covered:
        return inconclusive(_joined("No option could be shown to matter.", *remarks))
    finding = _how_close(port, covered, *remarks)
    return variant("refuses_options", finding.message) if refused else finding


def of_extremes(port: AtExtremes, held: Finding) -> Finding:
    comparisons = list(map(port.compare, port.tried))
    length = real_tokens(comparisons[0].expected.inputs).shape[1]
    words = (
        f"Outputs are the reference's, up to {port.allowed} rounding, on rows of up to {length} "
        f"tokens with: {listed(comparisons)}."
    )
    if cap := comparisons[0].oracle.config.score_cap:
        words += f" Those are scores before the cap, which holds them within {cap:g}."
    if not port.tried_the_mask:
        return skipped(f"{words} To try the mask, let `forward` take `keep`.")
    return passed(f"{words} Hidden tokens stay hidden.")


def _how_close(port: PortCaller, comparisons: Sequence[Comparison], *remarks: str) -> Finding:
    if not (telling := [comparison for comparison in comparisons if not comparison.blind]):
        advice = "Check a finer build."
        return inconclusive(f"Rounding to {port.precision} could hide any fault. {advice}")
    worst = max(telling, key=lambda comparison: comparison.ratio)
    count = sum(len(comparison.outputs) for comparison in telling)
    logits, pooled = worst.expected.logits, worst.checkpoint.outline.pooled
    outputs = "Logits" if logits else "Hidden states (the head was not tried)"
    words = (
        f"{outputs} are within {worst.ratio:.1f} times {port.precision} rounding "
        f"({worst.noise.precision.allowance} is allowed) of {worst.oracle.NAME}, over {count:,} "
        f"{'rows' if logits and pooled else 'tokens'} of checkpoints with: {listed(telling)}."
    )
    names = {comparison.checkpoint.name for comparison in telling}
    stepped = sum(case.stepped and case.checkpoint.name in names for case in port.tried)
    steps = f"Cached steps agree too, on {stepped} of them." if stepped else ""
    return passed(_joined(words, steps, *remarks))


def _refused(refusal: Refusal) -> str:
    if (form := refusal.checkpoint.form) is None:
        return refusal.checkpoint.about
    return f"config.json {form.about}" if form.whole else form.words


def _forms_taken(comparisons: Sequence[Comparison]) -> str:
    forms = (each.checkpoint.form for each in comparisons if not each.blind)
    taken = "; ".join(dict.fromkeys(form.about for form in forms if form))
    return f"It also reads config.json: {taken}." if taken else ""


def _unresolved(comparisons: Sequence[Comparison]) -> str:
    """Which faults this precision would hide."""
    if not (precision := comparisons[0].noise.precision).lossy:
        return ""
    unseen = [
        words
        for words, fault in comparisons[0].oracle.telling_faults().items()
        if not any(comparison.rules_out([fault]) for comparison in comparisons)
    ]
    bound = min(comparison.noise.bound for comparison in comparisons)
    examples = f", such as {', '.join(unseen)}" if unseen else ""
    return (
        f"In {precision.name}, a fault that moves outputs by less than {bound:.0e} can't be "
        f"resolved{examples}. Check a float32 build for those."
    )


def _joined(*sentences: str) -> str:
    return " ".join(filter(None, map(str.strip, sentences)))
