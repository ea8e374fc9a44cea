"""What there is to show of each objective, in the terminal and on the page alike."""

from dataclasses import dataclass

from redkey_reports.explain.choice import Choice
from redkey_reports.views import around
from redkey_reports.wording import count
from redkey_spec import contracts
from redkey_spec.contracts import Contract, Tokens
from redkey_spec.inputs import Mask

MOST_TOKENS = 32  # in a row, or along a side of a grid: more would not fit on a screen
MARKERS_MEAN = (
    "BOS and EOS mark a start and an end. <S0> stands for the removed span, and <S1> closes it."
)


@dataclass(frozen=True)
class Row:
    """The tokens that one stack is given."""

    tokens: Tokens
    focus: int  # the slot that predicts the word, or the source's sentinel

    def window(self, most: int = MOST_TOKENS) -> range:
        """The slots to show: all, or so many around the focus."""
        return around(self.focus, most, len(self.tokens))

    def part(self, what: str, shown: range) -> str:
        """Says which slots are shown, unless all are."""
        if len(shown) == len(self.tokens):
            return ""
        return f"{what} {shown.start + 1:,}-{shown.stop:,} of {len(self.tokens):,}"


@dataclass(frozen=True, eq=False)
class Visibility:
    name: str
    queries: Row
    keys: Row
    allowed: Mask  # [queries, keys]
    predicts: bool = True  # whether the queries' outputs are scored, as an encoder's in T5 are not

    @property
    def size(self) -> str:
        rows, columns = self.allowed.shape
        pairs = count(self.allowed.size, "pair")
        counted = pairs if self.allowed.all() else f"{self.allowed.sum():,} of {pairs}"
        return f"[{rows},{columns}], {counted}"

    def caption(self, rows: range, columns: range) -> str:
        return caption(self.queries.part("rows", rows), self.keys.part("columns", columns))


@dataclass(frozen=True)
class Lesson:
    name: str
    question: str
    contract: Contract
    inputs: Row
    source: Row | None
    grids: list[Visibility]

    @property
    def word(self) -> str:
        return str(self.contract.targets[self.inputs.focus])

    @property
    def evidence(self) -> tuple[Tokens, Tokens]:
        """What the prediction of the word may read: of the source, and of the inputs."""
        return self.contract.evidence_at(self.inputs.focus)

    @property
    def named_evidence(self) -> list[tuple[str, Tokens]]:
        """Its parts, each with the words that lead up to it in a sentence."""
        source, inputs = self.evidence
        return [("the source", source), ("and the prefix", inputs)] if source else [("", inputs)]

    @property
    def caption(self) -> str:
        source = self.source.part("source slots", self.source.window()) if self.source else ""
        return caption(source, self.inputs.part("input slots", self.inputs.window()))

    @property
    def target_count(self) -> str:
        return count(len(self.contract.scored), "target")


def objectives(choice: Choice) -> dict[str, Lesson]:
    words, place, span = choice.words, choice.place, choice.span
    return {
        "BERT": _one_stack(
            "masked language modelling",
            "Which word is hidden, given the words on both sides?",
            contracts.masked(words, place),
            place,
        ),
        "GPT": _one_stack(
            "next-token prediction",
            "What comes next, given only what came before?",
            contracts.next_token(words),
            place,
        ),
        "T5": _two_stacks(
            "span denoising",
            "Which words were removed, given the rest?",
            contracts.span_removed(words, span.start, span.stop),
            place if place in span else span.start,
            sentinel=span.start,
        ),
    }


def conclusion(three: dict[str, Lesson]) -> str:
    bert, gpt, t5 = (len(each.contract.scored) for each in three.values())
    return (
        f"The three read different evidence, and score {bert:,}, {gpt:,} and {t5:,} targets. "
        "So a lower loss under one of them does not mean a better model."
    )


def caption(*parts: str) -> str:
    return f"Shown: {' and '.join(filter(None, parts))}." if any(parts) else ""


def abridged(tokens: Tokens) -> tuple[Tokens, str, Tokens]:
    """The first tokens, a mark for those left out, if any, and the last ones."""
    if len(tokens) <= MOST_TOKENS:
        return tokens, "", ()
    half = MOST_TOKENS // 2
    return tokens[:half], f"({len(tokens) - 2 * half:,} more)", tokens[-half:]


def _one_stack(name: str, question: str, contract: Contract, place: int) -> Lesson:
    inputs = Row(contract.inputs, contract.places.index(place))
    grid = Visibility("self-attention", inputs, inputs, contract.self_attention())
    return Lesson(name, question, contract, inputs, None, [grid])


def _two_stacks(name: str, question: str, contract: Contract, place: int, sentinel: int) -> Lesson:
    inputs = Row(contract.inputs, contract.places.index(place))
    source = Row(contract.source, sentinel)
    grids = [
        Visibility("encoder self-attention", source, source, contract.source_attention(), False),
        Visibility("decoder self-attention", inputs, inputs, contract.self_attention()),
        Visibility("cross-attention", inputs, source, contract.cross_attention()),
    ]
    return Lesson(name, question, contract, inputs, source, grids)
