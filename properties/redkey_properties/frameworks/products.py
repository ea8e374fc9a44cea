"""The precision in which torch really multiplies, which an output's dtype need not show."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from redkey_properties.frameworks import dtype_name
from redkey_properties.frameworks.lookups import uncompiled
from redkey_spec.precision import PRECISIONS

_PRODUCTS = {
    *("linear", "matmul", "__matmul__", "mm", "bmm", "addmm", "baddbmm", "einsum", "conv1d"),
    *("scaled_dot_product_attention", "multi_head_attention_forward"),
}
_WIDTH = 128  # of a trial product: a smaller one may get an exact kernel


class Products(NamedTuple):
    """Of one call. Each is float32 unless it is coarser."""

    setting: str = "float32"  # the coarsest that autocast or TF32 made of a float32 product
    usual: str = "float32"  # the dtype of most products; a few coarse ones may be the fault

    @property
    def precision(self) -> str:
        return coarsest(self.setting, self.usual)


def products_during(call: Callable[[], object]) -> Products:
    torch: Any = sys.modules.get("torch")
    if torch is None:
        return Products()
    settings, dtypes = {"float32"}, Counter[str]()

    class Watching(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
        def __torch_function__(
            self, function: Any, _: Any, given: Any = (), named: Any = None
        ) -> Any:
            result = function(*given, **named or {})
            if getattr(function, "__name__", "") in _PRODUCTS:
                product = result[0] if isinstance(result, tuple) else result
                dtypes[dtype_name(product)] += 1
                if product.dtype != torch.float64:
                    settings.add(_in_force(torch, product.device))
            return result

    with uncompiled(), Watching():
        call()
    most = (name for name, count in dtypes.items() if 2 * count > dtypes.total())
    return Products(coarsest(*settings), coarsest("float32", *PRECISIONS.keys() & most))


@contextmanager
def formats_in_use() -> Iterator[set[str]]:
    """Those in which modules compute meanwhile."""
    torch, seen, tried = sys.modules["torch"], set(), set()

    def see(module: Any, inputs: Any, output: Any) -> None:
        if isinstance(output, torch.Tensor) and output.is_floating_point():
            seen.add(dtype_name(output))
            state = output.device, torch.is_autocast_enabled(output.device.type)
            if state not in tried:
                tried.add(state)
                seen.add(_in_force(torch, output.device))

    with torch.nn.modules.module.register_module_forward_hook(see):
        yield seen


def coarsest(*precisions: str) -> str:
    return max(precisions, key=lambda name: PRECISIONS[name].rounding)


def _in_force(torch: Any, device: Any) -> str:
    """Tried rather than read off the flags: most processors ignore TF32, and are then exact."""
    place = {"dtype": torch.float32, "device": device}
    numbers = torch.full((_WIDTH, _WIDTH), 1 + 2**-9 + 2**-20, **place)
    product = numbers @ torch.eye(_WIDTH, **place)
    if product.dtype != torch.float32:
        return dtype_name(product)
    return {1: "bfloat16", 1 + 2**-9: "tf32"}.get(product[0, 0].item(), "float32")
