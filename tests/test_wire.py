"""The protocol's messages: what is written is read back, and nothing else gets through."""

import io
import json
import tracemalloc
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

from redkey_properties.adapters.process import wire

scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
tensors = npst.arrays(
    st.sampled_from([name for name in wire.DTYPES if name != "bfloat16"]),
    npst.array_shapes(min_dims=0, min_side=0, max_side=3),
)
keys = st.sampled_from(["ids", "value", "é\n"])
values = st.recursive(
    scalars | tensors, lambda inner: st.lists(inner) | st.dictionaries(keys, inner), max_leaves=6
)
messages = st.dictionaries(keys, values)


def read(data):
    return wire.read(io.BytesIO(data))


def line(**message):
    return json.dumps(message).encode() + b"\n"


@given(messages, messages)
def test_messages_come_back_one_by_one(first, second):
    stream = io.BytesIO(wire.encode(first) + wire.encode(second))
    np.testing.assert_equal([wire.read(stream), wire.read(stream)], [first, second])
    with pytest.raises(EOFError):
        wire.read(stream)


@given(tensors, st.data())
def test_a_cut_message_is_never_taken_for_a_whole_one(tensor, data):
    whole = wire.encode({"value": tensor})
    cut = data.draw(st.integers(0, len(whole) - 2))
    with pytest.raises((EOFError, wire.Garbled)):
        read(whole[:cut])


@given(tensors, st.integers(0, 90), st.binary(max_size=3))
def test_a_damaged_message_is_read_or_refused(tensor, place, noise):
    whole = wire.encode({"value": tensor})
    with suppress(EOFError, wire.Garbled):
        assert isinstance(read(whole[:place] + noise + whole[place + 1 :]), dict)


@given(
    st.sampled_from(list(wire.DTYPES)) | scalars | st.lists(scalars),
    st.lists(st.integers(-1, 3) | scalars, max_size=4) | scalars,
    st.integers(-1, 17) | scalars,
)
def test_no_tensor_reaches_beyond_its_bytes(dtype, shape, offset):
    tensor = {"dtype": dtype, "shape": shape, "offset": offset}
    with suppress(wire.Garbled):
        found = read(line(value=tensor, bytes=16) + bytes(16))["value"]
        assert list(found.shape) == shape
        assert 0 <= offset <= 16 - found.size * wire.DTYPES[dtype].itemsize


def test_tensors_are_little_endian_in_row_order_and_aligned():
    columns = np.array([[1, 3], [2, 4]], ">i4").T
    header, payload = wire.encode({"keep": np.array([True]), "ids": columns}).split(b"\n", 1)
    assert json.loads(header)["ids"] == {"dtype": "int32", "shape": [2, 2], "offset": 8}
    assert payload.hex(" ", 4) == "01000000 00000000 01000000 02000000 03000000 04000000"


def test_bfloat16_is_widened():
    header = line(value={"dtype": "bfloat16", "shape": [2]}, bytes=4)
    assert read(header + bytes.fromhex("803f 20c0"))["value"].tolist() == [1, -2.5]


def test_windows_line_ends_and_a_byte_order_mark_are_read():
    assert read(b'\xef\xbb\xbf{"value": 1}\r\n') == {"value": 1}


FOUR = {"dtype": "int32", "shape": [1]}
REFUSED = {
    "from 0 to 4,294,967,296": line(bytes=wire.MOST_BYTES + 1),
    "does not fit": line(value={"dtype": "float32", "shape": [10**6, 10**6]}),
    "empty tensor": line(value={"dtype": "bool", "shape": [10**12, 0]}),
    "overlap": line(value=[FOUR, FOUR], bytes=4) + bytes(4),
    "up to 16 sizes": line(value={"dtype": "bool", "shape": [0] * 17}),
    "none of bool": line(value={"dtype": "object", "shape": []}),
    "nests more than 16": b'{"value": ' + b"[" * 16 + b"]" * 16 + b"}\n",
    "nests more": b"[" * 50_000 + b"\n",
    "'Loading...', which is no JSON object": b"Loading...\n",
}


@pytest.mark.parametrize("complaint", REFUSED)
def test_limits_hold_before_anything_is_allocated(complaint):
    tracemalloc.start()
    try:
        with pytest.raises(wire.Garbled, match=complaint):
            read(REFUSED[complaint])
        assert tracemalloc.get_traced_memory()[1] < 2**23
    finally:
        tracemalloc.stop()


def test_an_endless_line_is_read_only_to_the_limit():
    stream = io.BytesIO(b" " * 2 * wire.LONGEST_LINE)
    with pytest.raises(wire.Garbled, match="a line of more than"):
        wire.read(stream)
    assert stream.tell() == wire.LONGEST_LINE + 1
