"""Words and numbers, as every output shows them."""

from collections.abc import Collection, Iterable, Sequence
from datetime import datetime
from typing import Any

from redkey_reports.earlier import is_earlier
from redkey_spec.claims import CLAIMS
from redkey_spec.evidence import Rate
from redkey_spec.results import DEFINING_TOPICS, WITH_AN_ORIGINAL, Result, Run, Verdict, few

INAPPLICABLE = "not applicable"
# In the closing line.
_MOST_COVERAGES = 3
_MOST_VARIANTS = 4  # that are given with their claims
# What a claim compares, and with whose, unless it is a model's outputs.
_COMPARED = {"tokenizer.ids": ("ids", "tokenizer"), "server.numbers": ("replies", "model")}


def printable(text: str, keep: str = "") -> str:
    """`text` with control, invisible and invalid characters spelt out, but for those in `keep`."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c in keep else ascii(c)[1:-1] for c in text)


def statement(result: Result) -> str:
    """A run that an early version saved has only the claim's id."""
    return result.statement or (CLAIMS[result.claim].statement if result.claim in CLAIMS else "")


def source(result: Result) -> str:
    return result.source or (CLAIMS[result.claim].source if result.claim in CLAIMS else "")


def citation(result: Result) -> str:
    """The source, unless the result is an error or an adapter's slip, which contradicts none."""
    return "" if result.verdict is Verdict.ERROR or result.is_slip else source(result)


def variant_meaning(result: Result) -> str:
    return CLAIMS[result.claim].variants.get(result.variant, "") if result.claim in CLAIMS else ""


def label(result: Result) -> str:
    """The verdict, or what an expectation or the reason for a skip makes of it."""
    if not result.applies:
        return INAPPLICABLE
    if result.unexpected_pass:
        return "unexpected pass"
    return (
        f"known {result.verdict}" if result.verdict.broken and result.expected else result.verdict
    )


def remarks(result: Result) -> list[str]:
    """All that is said after the evidence."""
    said = [*result.notes, *filter(None, [result.coverage])]
    if result.variant:
        meaning = variant_meaning(result)
        said.append(f"Variant {result.variant}" + (f": {meaning}" if meaning else "."))
    if result.unexpected_pass:
        said.append(f"Listed as a known failure ({result.expected}), but it held: unlist it.")
    elif result.expected:
        said.append(f"Known failure: {result.expected}")
    return said


def count(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def tally(results: Iterable[Result]) -> str:
    """The counts, which always say how many of the claims that apply were not checked."""
    labels = [label(result) for result in results]
    counted = {
        "fail": ("failed", "failed"),
        "error": ("error", "errors"),
        "known fail": ("known failure", "known failures"),
        "known error": ("known error", "known errors"),
        "unexpected pass": ("unexpected pass", "unexpected passes"),
        "pass": ("passed", "passed"),
        "variant": ("variant", "variants"),
    }
    parts = [count(labels.count(key), *nouns) for key, nouns in counted.items() if key in labels]
    left = {verdict: labels.count(verdict) for verdict in (Verdict.INCONCLUSIVE, Verdict.SKIPPED)}
    why = ", ".join(f"{number:,} {verdict}" for verdict, number in left.items() if number)
    unchecked = f"{sum(left.values()):,} not checked"
    return ", ".join([*parts, f"{unchecked} ({why})" if why else unchecked])


def is_judged(run: Run) -> bool:
    """A run that holds only measurements has no verdict on conformance."""
    return bool(run.results or run.unloaded) or not run.tables


def conclusion(run: Run) -> str:
    return "OK" if run.ok else printable(f"NOT OK: {run.objection}")


def nothing_to_try(subjects: Collection[str]) -> str:
    return printable(f"Nothing was left to try on {few(subjects)}.")


def doubts(results: Iterable[Result]) -> str:
    """A sentence on the defining claims that are inconclusive; empty if none is."""
    doubtful = [
        r for r in results if r.topic in DEFINING_TOPICS and r.verdict is Verdict.INCONCLUSIVE
    ]
    topics = " and ".join(dict.fromkeys(result.topic for result in doubtful))
    subjects = few(dict.fromkeys(result.subject for result in doubtful))
    return (
        printable(f"Defining claims ({topics}) are inconclusive for {subjects}.") if topics else ""
    )


def uncompared(results: Iterable[Result], option: str = "--against TARGET") -> str:
    """What to say of the subjects that were not held against an original, if any."""
    comparisons = [result for result in results if result.claim in WITH_AN_ORIGINAL]
    if doubtful := [r.subject for r in comparisons if r.verdict is Verdict.INCONCLUSIVE]:
        names = few(dict.fromkeys(doubtful))
        return printable(f"The comparison with the original is inconclusive for {names}.")
    skips = [result for result in comparisons if result.verdict is Verdict.SKIPPED]
    kinds: dict[tuple[str, str], list[str]] = {}
    for skip in skips:
        kinds.setdefault(_COMPARED.get(skip.claim, ("outputs", "model")), []).append(skip.subject)
    said = [
        f"The {what} of {few(subjects, 2)} were not compared with another {whose}'s."
        for (what, whose), subjects in kinds.items()
    ]
    if any("`against=`" in skip.message for skip in skips):
        said.append(f"If there is one to match, name it with `{option}` or `against=`.")
    return printable(" ".join(said))


def coverage(results: Sequence[Result]) -> list[str]:
    """A sentence on each subject of which only a part was tried, as far as a line can hold them."""
    alone = len({result.subject for result in results}) == 1
    said = dict.fromkeys(
        printable(r.coverage if alone else f"{r.subject}: {r.coverage}")
        for r in results
        if r.coverage
    )
    more = len(said) - _MOST_COVERAGES
    return [*list(said)[:_MOST_COVERAGES], *([f"-v gives {more:,} more."] if more > 0 else [])]


def variants(results: Iterable[Result]) -> str:
    """A sentence that names every variant, however many subjects have it; empty if none has."""
    found = dict.fromkeys((r.claim, r.variant) for r in results if r.verdict is Verdict.VARIANT)
    if len(found) <= _MOST_VARIANTS:
        names = [f"{claim} ({name})" if name else claim for claim, name in found]
    else:
        names = list(dict.fromkeys(name or claim for claim, name in found))
    return printable(f"Variant{'s' * (len(names) > 1)}: {', '.join(names)}.") if names else ""


def caveats(run: Run) -> list[str]:
    """What the verdict does not cover."""
    untried = nothing_to_try(run.untried) if run.untried else ""
    failing = {result.subject for result in run.results if result.alarming}  # which says enough
    others = [result for result in run.results if result.subject not in failing]
    said = variants(run.results), untried, doubts(others), *coverage(others), uncompared(others)
    kept = sum(is_earlier(result) and result.applies for result in run.results)
    earlier = f"{count(kept, 'result is', 'results are')} from an earlier run." if kept else ""
    return list(filter(None, [earlier, *said]))


def closing_line(run: Run) -> str:
    missing = "" if run.complete else " Some results are missing."
    if is_judged(run):
        return " ".join([f"{conclusion(run)}. {tally(run.results)}.{missing}", *caveats(run)])
    sizes = (f"{name} ({count(len(rows), 'row')})" for name, rows in run.tables.items())
    return printable(f"Tables: {', '.join(sizes)}.{missing}")


def headline(run: Run) -> str:
    """The verdict, as a title."""
    if not is_judged(run):
        return "Measurements"
    if broken := [result for result in run.results if result.alarming and not result.is_slip]:
        claims = count(len({result.claim for result in broken}), "claim is", "claims are")
        subjects = len({result.subject for result in broken})
        return f"{claims} broken" + (f" in {subjects:,} subjects" if subjects > 1 else "")
    if not run.ok:
        return printable(f"Not OK: {run.objection}")
    known = run.counts[Verdict.FAIL] + run.counts[Verdict.ERROR]
    return "Only known failures" if known else "No claim was found broken"


def title(table: str) -> str:
    titles = {
        "changes": "What changed",
        "curves": "Training curves",
        "unreached": "Not reached",
        "ratios": "Cost ratios",
    }
    return titles.get(table, table[:1].upper() + table[1:])


def when_made(run: Run) -> str:
    if run.made:
        return printable(f"Run on {run.made.replace('T', ' at ')}.")
    now = datetime.now().astimezone().isoformat(timespec="seconds").replace("T", " at ")
    return f"The run does not say when it was made. This page was written on {now}."


def circumstances(run: Run) -> dict[str, str]:
    """When the run was made, and what is needed to repeat it."""
    facts = {"made": run.made} if run.made else {}
    facts |= {"seed": str(run.seed), "profile": run.profile, **run.versions, **run.hardware}
    return {printable(key): printable(value) for key, value in facts.items()}


def cell(value: Any) -> str:
    """One value of a table, for reading; the CSV and the JSON keep every digit."""
    if value is None:
        return ""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int):
        return f"{value:,}"
    if isinstance(value, float):
        whole = 1000 <= abs(value) < 1e9
        return cell(round(value)) if whole else f"{value:.4g}"
    return printable(str(value))


def interval(low: float, high: float) -> str:
    return f"{cell(low)} to {cell(high)}"


def grid_size(rows: list[str]) -> str:
    """A grid's shape, and how many of its pairs of an output and a token are read."""
    cells = "".join(rows)
    pairs = count(cells.count("#"), "pair")
    shape = f"[{len(rows)},{max(map(len, rows), default=0)}]"
    return f"{shape}, at least {pairs}" if "?" in cells else f"{shape}, {pairs}"


def token(value: int | float | str) -> str:
    return f"{value:.6g}" if isinstance(value, float) else printable(str(value))


def allowed(rate: Rate) -> str:
    if rate.least is None or rate.most is None or cell(rate.least) == cell(rate.most):
        return cell(rate.expected)
    return interval(rate.least, rate.most)


def rate_name(rate: Rate) -> str:
    return printable(f"{rate.name}, {rate.by} {rate.at}" if rate.by else rate.name)


def misses(rate: Rate) -> bool:
    """Whether the interval leaves out the expected value."""
    return rate.expected < rate.low or rate.expected > rate.high
