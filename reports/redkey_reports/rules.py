"""A claim's rule as a reader wants it: its code, and what the names in that code mean."""

import ast
import inspect
import re
import textwrap
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from redkey_spec import relations
from redkey_spec.claim import Claim

_TRUTH_VALUES = ("bool", "Mask")  # the return types of an exact rule


@dataclass(frozen=True)
class Listing:
    code: str
    notes: list[str]  # how to read it, a sentence or two each


def listing(claim: Claim) -> Listing | None:
    """None if the rule is no `def` whose source is at hand, as at a prompt or in some notebooks."""
    rules = claim.rule, *(clause.rule for clause in claim.clauses)
    found = list(filter(None, (_listing(rule, claim.statement) for rule in rules)))
    notes = dict.fromkeys(note for each in found for note in each.notes)
    return Listing("\n\n".join(each.code for each in found), list(notes)) if found else None


def _listing(rule: Callable[..., Any], statement: str) -> Listing | None:
    try:
        source = textwrap.dedent(inspect.getsource(rule))
        function = ast.parse(source).body[0]
    except (OSError, TypeError, SyntaxError, IndexError):
        return None
    # For a lambda, `getsource` gives the whole statement that holds it.
    if not isinstance(function, ast.FunctionDef) or rule.__name__ == "<lambda>":
        return None
    function.decorator_list = []
    return Listing(
        _code(source.split("\n"), function, statement),
        list(_notes(function, inspect.getmodule(rule))),
    )


def _code(lines: list[str], function: ast.FunctionDef, statement: str) -> str:
    """From `def` on, without the paragraph of the docstring that is the statement."""
    summary, _, rest = (ast.get_docstring(function) or "").partition("\n\n")
    first = function.body[0]
    indent = lines[first.lineno - 1][: first.col_offset]
    if summary.split() == statement.split() and len(function.body) > 1 and indent.isspace():
        comment = [f"{indent}# {line}".rstrip() for line in rest.splitlines()]
        lines = [*lines[: first.lineno - 1], *comment, *lines[first.end_lineno :]]
    return "\n".join(lines[function.lineno - 1 :]).rstrip()


def _notes(function: ast.FunctionDef, module: ModuleType | None) -> Iterator[str]:
    """What the result means, and then the spec's other names."""
    returned = re.findall(r"\w+", ast.unparse(function.returns)) if function.returns else []
    if returned and returned[-1] in _TRUTH_VALUES:
        yield "The claim holds if all that the rule returns is true."
    if module is None or not _in_spec(module.__name__):
        return
    used = dict(_globals_used(function, module))
    for name, value in used.items():
        if _is_relation(value):
            yield f"`{name}({_parameters(value)})` must hold: {_summary(value)}"
        elif name in returned and inspect.isclass(value) and _in_spec(value.__module__):
            yield f"`{name}({_parameters(value)})`: {_summary(value)}"
    for name, value in used.items():
        if isinstance(value, Claim):
            yield f"`{name}` is the rule of {value.id}."
        elif inspect.isfunction(value) and _in_spec(value.__module__):
            summary = _summary(value) or f"See {value.__module__}."
            yield f"`{name}({_parameters(value)})`: {summary}"
        elif isinstance(value, int | float | tuple):
            yield f"`{name}` is {value!r}."
    # A topic's docstring describes the parameters that its rules share.
    for paragraph in (module.__doc__ or "").split("\n\n"):
        if any(f"`{parameter.arg}`" in paragraph for parameter in function.args.args):
            yield " ".join(paragraph.split())


def _globals_used(function: ast.FunctionDef, module: ModuleType) -> Iterator[tuple[str, Any]]:
    own = {node.arg for node in ast.walk(function) if isinstance(node, ast.arg)} | {
        node.id
        for node in ast.walk(function)
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
    }
    known = {name: value for name, value in vars(module).items() if name not in own}
    for node in ast.walk(function):
        match node:
            case ast.Name(name) if name in known:
                yield name, known[name]
            case ast.Attribute(ast.Name(name), attribute) if inspect.ismodule(known.get(name)):
                if _in_spec(known[name].__name__):
                    yield f"{name}.{attribute}", getattr(known[name], attribute)


def _in_spec(module: str) -> bool:
    return module.startswith("redkey_spec.")


def _is_relation(value: object) -> bool:
    return inspect.isclass(value) and value.__module__ == relations.__name__


def _parameters(value: Any) -> str:
    return ", ".join(inspect.signature(value).parameters)


def _summary(value: object) -> str:
    return " ".join((inspect.getdoc(value) or "").partition("\n\n")[0].split())
