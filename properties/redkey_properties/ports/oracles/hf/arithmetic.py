"""A model's pass in float64, or in another precision, without a copy of its weights.

transformers casts to float32 inside norms, softmax and rotary positions, so `model.double()` is
not float64. Here each torch function is intercepted instead.
"""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from redkey_impl.ops import Ops
from redkey_properties.reference.rounding import EMULATIONS, Rounded, Tf32, to_tf32

_FLOATS = {torch.float16, torch.bfloat16, torch.float32, torch.float64}
_CASTS = {"float", "half", "bfloat16", "double"}
_QUESTIONS = {"__get__", "size", "dim", "numel", "is_floating_point", "__len__", "__bool__"}
_LOOKUPS = {"embedding", "__getitem__"}  # a table is large, so only the rows read are cast
_TO_WHOLE = {"long", "int", "floor", "ceil"}
_IN_PLACE = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__"}

PRODUCTS = {"matmul", "__matmul__", "bmm", "baddbmm"}
# Kernels that read and write half precision. Norms and rotary angles stay wide, as is usual.
_KERNELS = {*PRODUCTS, "einsum", "conv1d", "layer_norm", "gelu", "silu"}
_LAYERS = {"multi_head_attention_forward", "gru", "lstm", "rnn_tanh"}  # whose steps can't be seen
_ELEMENTWISE = {"add", "mul", "__add__", "__mul__"}
_AUTOCASTS = "cpu", "cuda", "xpu"
_QUERIES = 512  # whose scores are held at once
_LOWEST = torch.finfo(torch.float16).min  # a mask must stay finite


@contextmanager
def computing_in(precision: str, shared: Collection[int] = ()) -> Iterator[None]:
    """No precision means float64. The storages at the `shared` addresses are never written."""
    ops = EMULATIONS[precision]() if precision else Ops()
    dtype, usual = torch.float32 if precision else torch.float64, torch.get_default_dtype()
    mode = _InOneType(dtype, shared) if type(ops) is Ops else _Emulated(ops, shared)
    torch.set_default_dtype(dtype)
    try:
        # Some models seed the global generator.
        with torch.no_grad(), torch.random.fork_rng(devices=[]), mode:
            yield
    finally:
        torch.set_default_dtype(usual)


class _InOneType(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Every floating-point tensor and type that a function is given becomes this one."""

    def __init__(self, dtype: Any, shared: Collection[int]) -> None:
        super().__init__()
        self.dtype, self.others, self.shared = dtype, _FLOATS - {dtype}, shared

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = function.__name__, kwargs or {}
        if name in _QUESTIONS:
            return function(*args, **kwargs)
        if name in _CASTS:
            return args[0].to(self.dtype)
        if name in _LOOKUPS:
            return self.look_up(function, args, kwargs)
        if self.shared and (name in _IN_PLACE or (name[-1] == "_" and name[-2] != "_")):
            self._own(args[0] if args else kwargs.get("tensor"))  # torch.nn.init names it
        args = [self.cast(item) for item in args]
        if name in _TO_WHOLE or (name == "to" and args[-1] is torch.int64):
            # A bucket's edge is a logarithm that is whole, and float64 may fall just short of it.
            args[0] = args[0].float().to(self.dtype) if args[0].is_floating_point() else args[0]
        if kwargs:
            kwargs = {key: self.cast(item) for key, item in kwargs.items()}
        if name == "_grouped_mm" and (args[0].dim(), args[1].dim()) == (2, 3):
            return self._by_expert(*args, **kwargs)
        if not any(map(torch.is_autocast_enabled, _AUTOCASTS)):
            return self.compute(function, args, kwargs)
        with ExitStack() as plain:
            for device in filter(torch.is_autocast_enabled, _AUTOCASTS):
                plain.enter_context(torch.autocast(device, enabled=False))
            return self.compute(function, args, kwargs)

    def cast(self, item: Any) -> Any:
        if isinstance(item, torch.Tensor):
            return item.to(self.dtype) if item.dtype in self.others else item
        kind = type(item)
        if kind is list or kind is tuple:
            return kind(map(self.cast, item))
        return self.dtype if kind is torch.dtype and item in self.others else item

    def look_up(self, function: Any, args: Any, kwargs: Any) -> Any:
        return self.cast(function(*args, **kwargs))

    def compute(self, function: Any, args: Any, kwargs: Any) -> Any:
        return function(*args, **kwargs)

    def _by_expert(self, x: Any, weights: Any, offs: Any, bias: Any = None, **_: Any) -> Any:
        """[N,in] by [experts,in,out]. torch's grouped product takes no float64."""
        *groups, rest = x.tensor_split(offs.tolist())
        products = [
            self.compute(torch.matmul, pair, {}) for pair in zip(groups, weights, strict=True)
        ]
        if bias is not None:
            products = [product + each for product, each in zip(products, bias, strict=True)]
        return torch.cat([*products, rest.new_zeros(len(rest), weights.shape[2])])

    def _own(self, target: Any) -> None:
        """Before it is written to."""
        if isinstance(target, torch.Tensor) and (
            target.dtype in self.others or target.untyped_storage().data_ptr() in self.shared
        ):
            target.data = self.cast(target).clone()


class _Emulated(_InOneType):
    """Float32, with the reference's own emulation of a precision in the steps that it rounds."""

    def __init__(self, ops: Ops, shared: Collection[int]) -> None:
        super().__init__(torch.float32, shared)
        self.ops = ops

    def look_up(self, function: Any, args: Any, kwargs: Any) -> Any:
        rows = super().look_up(function, args, kwargs)
        if function.__name__ != "embedding":
            return rows
        return self.ops.embed("", rows, ...)  # type: ignore[arg-type]

    def compute(self, function: Any, args: Any, kwargs: Any) -> Any:
        name = function.__name__
        if name == "linear" and len(args) > 1:
            return self._linear(args[0], args[1].T, *args[2:], **kwargs)
        if name == "addmm" and not kwargs:
            return self._linear(args[1], args[2], args[0])
        if name in PRODUCTS and len(args) == 2:
            if args[0].shape[-1] == 1:  # positions times frequencies
                return function(*args, **kwargs)
            if args[1].dim() == 2:
                return self._linear(*args)
        if name == "scaled_dot_product_attention":
            return self._attend(*args, **kwargs)
        if name in _KERNELS:
            return self._round(function(*map(self._factor, args), **kwargs))
        if name in _LAYERS:
            outputs = function(*map(self._factor, args), **kwargs)
            return tuple(map(self._round, outputs))
        result = function(*args, **kwargs)
        # Residuals, gates and rotations: two activations of one shape.
        both = name in _ELEMENTWISE and args[0].shape == getattr(args[1], "shape", None)
        return self._round(result) if name == "softmax" or (both and result.dim() > 1) else result

    def _linear(self, x: Any, weight: Any, bias: Any = None) -> Any:
        """[..., in] by [in, out]."""
        if not x.numel():  # an expert that no token chose
            return x @ weight
        return self.ops.linear("", x, weight, bias)

    def _attend(
        self,
        query: Any,
        key: Any,
        value: Any,
        attn_mask: Any = None,
        dropout_p: float = 0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Any:
        """As eager attention, which stores its scores, and so rounds more than any fused kernel."""
        if enable_gqa:
            key, value = (
                x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value)
            )
        query, key, value = map(self._factor, (query, key, value))
        scale = query.shape[-1] ** -0.5 if scale is None else scale
        queries, keys = (torch.arange(x.shape[-2], device=x.device) for x in (query, key))
        outputs = []
        for some in queries.split(_QUERIES):
            scores = self._round(self._round(query[..., some, :] @ key.mT) * scale)  # [...,Q,K]
            mask = keys <= some[:, None] if is_causal else attn_mask
            if mask is not None:
                mask = mask[..., some, :] if mask is attn_mask and mask.shape[-2] > 1 else mask
                is_bias = mask.is_floating_point()
                scores = self._round(scores + mask) if is_bias else scores.where(mask, -torch.inf)
            outputs.append(self._factor(scores.softmax(dim=-1).nan_to_num()) @ value)
        return self._round(torch.cat(outputs, dim=-2))

    def _factor(self, x: Any) -> Any:
        """As a product reads it."""
        if isinstance(x, list):
            return list(map(self._factor, x))
        is_float = getattr(x, "dtype", None) is torch.float32
        return to_tf32(x) if isinstance(self.ops, Tf32) and is_float else self._round(x)

    def _round(self, x: Any) -> Any:
        if isinstance(self.ops, Rounded) and getattr(x, "dtype", None) is torch.float32:
            return self.ops.round(x.clamp(min=_LOWEST))
        return x
