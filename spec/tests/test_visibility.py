"""The visibility rules, held against the reference's own attention maps."""

import numpy as np
import pytest

from redkey_impl.models import tiny_model
from redkey_spec.visibility import grid


def attended(family, name, *lengths):
    trace = {}
    tiny_model(family).forward(*(5 + np.arange(n)[None] for n in lengths), trace=trace)
    return trace[name][0, 0] > 0  # [queries, keys] of the first row and head


@pytest.mark.parametrize(
    ("family", "name", "lengths", "causal", "shape", "pairs"),
    [
        ("bert", "encoder.0.attention", [3], False, (3, 3), 9),
        ("gpt1", "decoder.0.attention", [4], True, (4, 4), 10),
        ("gpt2", "decoder.1.attention", [20], True, (20, 20), 210),
        ("t5", "encoder.0.attention", [2, 5], False, (2, 2), 4),
        ("t5", "decoder.0.attention", [2, 5], True, (5, 5), 15),
        ("t5", "decoder.0.cross", [2, 5], False, (5, 2), 10),
    ],
)
def test_the_reference_attends_where_the_rule_allows(family, name, lengths, causal, shape, pairs):
    measured = attended(family, name, *lengths)
    assert (measured.shape, measured.sum()) == (shape, pairs)
    assert np.array_equal(measured, grid(*shape, causal=causal))
