"""Which of its own tensors a torch model indexes, and with what, as one short call shows.

Names and sizes can't tell a table of tokens from one of positions. What is looked up in it can.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

from redkey_properties.frameworks.modules import in_eval_mode


class HeldTensor(NamedTuple):
    name: str
    saved: bool  # in a checkpoint, which fixes its size; any other may be rebuilt as rows grow


class Lookup(NamedTuple):
    """One axis of a table, and the entries that were taken from it."""

    table: HeldTensor
    size: int
    taken: Sequence[int]
    is_embedding: bool = False
    padding_idx: int | None = None


def lookups_during(call: Callable[[], object], modules: Sequence[Any]) -> list[Lookup]:
    torch = sys.modules["torch"]
    seen = []

    class Watching(torch.overrides.TorchFunctionMode):  # type: ignore[misc, name-defined]
        def __torch_function__(
            self, function: Any, _: Any, given: Any = (), named: Any = None
        ) -> Any:
            if function is torch.nn.functional.embedding:
                seen.append((given[1], given[0].clone(), True, (named or {}).get("padding_idx")))
            elif function is torch.Tensor.__getitem__:
                seen.append((given[0], given[1], False, None))
            return function(*given, **named or {})

    with leaving_no_trace(modules), Watching():
        call()
    tables = dict(_tables(modules))
    return [
        Lookup(tables[tensor.data_ptr()], size, taken, is_embedding, padding_idx)
        for tensor, index, is_embedding, padding_idx in seen
        if tensor.data_ptr() in tables
        for size, taken in _indexed_axes(tensor.shape, index)
    ]


@contextmanager
def leaving_no_trace(modules: Sequence[Any]) -> Iterator[None]:
    """No running statistic moves, no random number is used up, and nothing is compiled."""
    torch = sys.modules["torch"]
    with ExitStack() as stack:
        stack.enter_context(in_eval_mode(modules))
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.enter_context(uncompiled())
        yield


def uncompiled() -> AbstractContextManager[Any]:
    """What `torch.compile` wraps runs as it was written, and so can be watched."""
    compiler = sys.modules["torch"].compiler
    can = "torch._dynamo" in sys.modules and hasattr(compiler, "set_stance")
    return compiler.set_stance("force_eager") if can else nullcontext()


def _tables(modules: Sequence[Any]) -> Iterator[tuple[int, HeldTensor]]:
    """By address, which a view shares. Of tied tensors the first comes last, and so names both."""
    torch = sys.modules["torch"]
    for module in modules:
        saved = module.state_dict(keep_vars=True)
        held = {
            f"{path}.{name}".lstrip("."): item
            for path, part in module.named_modules()
            for name, item in (*vars(part).items(), *part.named_buffers(recurse=False))
        }
        for name, item in (*held.items(), *reversed(saved.items())):
            if type(item) in (torch.Tensor, torch.nn.Parameter) and not item.is_sparse:
                yield item.data_ptr(), HeldTensor(name, name in saved)


def _indexed_axes(shape: Sequence[int], index: Any) -> Iterator[tuple[int, Sequence[int]]]:
    """The size of each axis that a slice or an array of ids indexes, and what that takes."""
    parts = [part for part in (index if isinstance(index, tuple) else [index]) if part is not None]
    axis = 0
    for part in parts:
        if part is Ellipsis:
            axis += len(shape) - len(parts)
        elif isinstance(part, slice):
            yield shape[axis], range(shape[axis])[part]
        elif "int" in str(getattr(part, "dtype", "")):
            yield shape[axis], part.reshape(-1).tolist()
        axis += 1
