"""An explanation as lines of text. Widths are counted in a terminal's cells, not in characters."""

from collections.abc import Iterable

from rich.cells import cell_len, set_cell_size
from rich.text import Text

from redkey_reports.explain.choice import Choice
from redkey_reports.explain.objectives import (
    MARKERS_MEAN,
    Lesson,
    Row,
    Visibility,
    abridged,
    caption,
    conclusion,
)
from redkey_reports.text import wrap
from redkey_reports.wording import count, printable

_NARROWEST = 36  # a label, a word and a few cells of a grid fit in this; any less wraps
_INDENT = "  "
# Colour only repeats what the marks say.
_PREDICTED, _READ, _FAINT = "bold red", "bold blue", "dim"
_LEGEND = (
    "In a grid, a row is a query and a column is a key: # reads, and . does not. "
    "> marks the row that predicts the word. A target of - is not scored."
)


def render(choice: Choice, three: dict[str, Lesson], width: int) -> Text:
    width = max(width, _NARROWEST)
    blocks = [_sentence(choice, width), _prose(choice.notes, width)]
    for model, objective in three.items():
        blocks.append(_prose([f"{model}: {objective.name}"], width, "bold"))
        blocks[-1] += _prose([objective.question], width)
        inner = width - len(_INDENT)
        parts = [_contract(objective, inner), _evidence(objective, inner)]
        parts += [_grid(attention, inner) for attention in objective.grids]
        blocks += [[Text(_INDENT) + line for line in part] for part in parts]
    blocks += [_prose([conclusion(three)], width), _prose([_LEGEND, MARKERS_MEAN], width, _FAINT)]
    lines = [line for block in blocks if block for line in (*block, Text())]
    for line in lines:
        line.rstrip()
    return Text("\n").join(lines[:-1])


def _sentence(choice: Choice, width: int) -> list[Text]:
    sentence = Row(choice.words, choice.place)
    shown = sentence.window()
    rows = {
        "sentence": [_token(sentence, place, width, _PREDICTED) for place in shown],
        "position": [Text(str(place + 1), _FAINT) for place in shown],
    }
    return _table(rows, width) + _prose([caption(sentence.part("words", shown))], width, _FAINT)


def _contract(objective: Lesson, width: int) -> list[Text]:
    """The source, and each input above its target."""
    source, inputs = objective.source, objective.inputs
    targets = Row(tuple(target or "-" for target in objective.contract.targets), inputs.focus)
    shown = inputs.window()
    name = "decoder input" if source else "input"
    rows = {
        name: [_token(inputs, slot, width) for slot in shown],
        objective.target_count: [_token(targets, slot, width, _PREDICTED) for slot in shown],
    }
    lines = _table(rows, width)
    if source:
        tokens = [_token(source, slot, width) for slot in source.window()]
        lines = _table({"source".ljust(len(name)): tokens}, width) + lines
    return lines + _prose([objective.caption], width, _FAINT)


def _evidence(objective: Lesson, width: int) -> list[Text]:
    """One sentence, filled to the width."""
    words = [*_quoted([objective.word], width, _PREDICTED), *_plain("is predicted from")]
    for lead, tokens in objective.named_evidence:
        first, gap, last = abridged(tokens)
        words += [*_plain(lead), *_quoted(first, width), *_plain(gap), *_quoted(last, width)]
        words.append(Text(f"({count(len(tokens), 'token')})", _FAINT))
    lines = [Text()]
    for word in words:
        if lines[-1].cell_len + word.cell_len > width:
            lines.append(Text(_INDENT))
        lines[-1].append(word).append(" ")
    return lines


def _quoted(tokens: Iterable[str], width: int, style: str = _READ) -> list[Text]:
    labels = [_label(token, width, style) for token in tokens]
    if labels:
        labels[0] = Text("`") + labels[0]
        labels[-1] = Text.assemble(labels[-1], "`")
    return labels


def _plain(phrase: str) -> list[Text]:
    return [Text(word) for word in phrase.split()]


def _grid(attention: Visibility, width: int) -> list[Text]:
    queries, keys = attention.queries, attention.keys
    rows = queries.window()
    labels = [_label(queries.tokens[row], width) for row in rows]
    margin = 2 + max(label.cell_len for label in labels) + 2  # the mark, the label and a gap
    columns, cell_widths, header = _header(keys, width, room=width - margin)

    lines = _prose([f"{attention.name}: {attention.size}"], width)
    lines += [Text(" " * margin) + line for line in header]
    for row, label in zip(rows, labels, strict=True):
        marked = attention.predicts and row == queries.focus
        line = _padded(Text.assemble(("> ", _PREDICTED) if marked else "  ", label), margin)
        for column, cell_width in zip(columns, cell_widths, strict=True):
            reads = attention.allowed[row, column]
            cell = Text("#", _READ if marked else "") if reads else Text(".", _FAINT)
            line += _padded(cell, cell_width)
        lines.append(line)
    return lines + _prose([attention.caption(rows, columns)], width, _FAINT)


def _header(keys: Row, width: int, room: int) -> tuple[range, list[int], list[Text]]:
    """The columns to show, their widths, and their labels: on one line, or else as stairs."""
    columns = keys.window()
    labels = {column: _label(keys.tokens[column], width) for column in columns}
    widths = [label.cell_len + 2 for label in labels.values()]
    if sum(widths) <= room:
        return columns, widths, [Text().join(map(_padded, labels.values(), widths))]
    while any(2 * step + labels[column].cell_len > room for step, column in enumerate(columns)):
        columns = keys.window(len(columns) - 1)
    stairs = [
        Text.assemble(("| " * step, _FAINT), labels[column]) for step, column in enumerate(columns)
    ]
    return columns, [2] * len(columns), stairs


def _table(rows: dict[str, list[Text]], width: int) -> list[Text]:
    """Named rows with their columns aligned, and folded where they are too wide."""
    margin = max(map(len, rows)) + 2
    lines = [_padded(Text(name, _FAINT), margin) for name in rows]
    folded: list[Text] = []
    for column in zip(*rows.values(), strict=True):
        cell_width = max(cell.cell_len for cell in column)
        if lines[0].cell_len + cell_width > width:
            folded += [*lines, Text()]
            lines = [_padded(Text(name, _FAINT), margin) for name in rows]
        for line, cell in zip(lines, column, strict=True):
            line.append(_padded(cell, cell_width + 2))
    return folded + lines


def _token(row: Row, slot: int, width: int, focus_style: str = "") -> Text:
    return _label(row.tokens[slot], width, focus_style if slot == row.focus else "")


def _label(token: str, width: int, style: str = "") -> Text:
    """A token, cut short so that two of them leave room for a grid."""
    text, most = printable(token), width // 4
    return Text(text if cell_len(text) <= most else set_cell_size(text, most - 1) + "…", style)


def _padded(text: Text, width: int) -> Text:
    return Text.assemble(text, " " * (width - text.cell_len))


def _prose(paragraphs: Iterable[str], width: int, style: str = "") -> list[Text]:
    return [Text(line, style) for text in paragraphs for line in wrap(text, width, "")]
