"""The floor: the reference's matrix products, with everything between them left out."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from redkey_impl.arrays import Array
from redkey_impl.fast_ops import FastOps
from redkey_properties.benchmarks.sides import reference_model
from redkey_properties.benchmarks.work import Benchmark, Sizes, model_calls
from redkey_properties.reference.models import as_subject


class Recorder(FastOps):
    """Notes each product of a run, so that it can be made again alone."""

    def __init__(self) -> None:
        self.products: list[Callable[[], Any]] = []
        self.operands: dict[object, Array] = {}

    def like(self, x: Array) -> Array:
        """One stand-in for all activations of a shape and layout, or they would fill memory."""
        key = x.shape, x.strides
        if key not in self.operands:
            self.operands[key] = np.ones_like(x)
        return self.operands[key]

    def linear(self, name: str, x: Array, weight: Array, bias: Array | None) -> Array:
        self.products.append(partial(super().linear, name, self.like(x), weight, None))
        return super().linear(name, x, weight, bias)

    def scores(self, name: str, queries: Array, keys: Array, bias: Array | None) -> Array:
        scores = super().scores(name, queries, keys, bias)
        queries, keys = self.like(queries), self.like(keys)
        self.products.append(partial(super().scores, name, queries, keys, None))
        self.products.append(partial(np.matmul, self.like(scores), keys))  # as the values
        return scores


def floor(source: str, model: str) -> Iterator[Benchmark]:
    recorder = Recorder()
    subject = as_subject(replace(reference_model(source), ops=recorder))
    for benchmark in model_calls(subject, model, "floor", Sizes.USUAL):
        recorder.products = []
        benchmark.run()
        yield replace(benchmark, run=partial(_multiply, recorder.products))


def _multiply(products: list[Callable[[], Any]]) -> None:
    for product in products:
        product()
