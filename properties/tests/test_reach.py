"""Rows reach what a model declares, whatever its size, its vocabulary and its memory."""

import gc
import weakref

import numpy as np
import pytest

import redkey
from redkey_properties.models.harness import budget
from redkey_properties.models.harness.folding import folded
from redkey_spec.configs.edges import edges_in

TABLE = np.random.default_rng(0).normal(size=(151_936, 8))
GPT2 = {"vocab_size": 50_257, "parameters": {"weight": (124_000_000,)}}


def mean_so_far(ids):
    return TABLE[ids].cumsum(axis=1) / np.arange(1, ids.shape[1] + 1)[:, None]


def leaking(where):
    """The outputs at these slots read the next token."""

    def forward(ids):
        leaks = where(np.arange(ids.shape[1]))[:, None]
        following = np.concatenate([ids[:, 1:], ids[:, -1:]], axis=1)
        return mean_so_far(ids) + leaks * (TABLE[following] - TABLE[ids])

    return forward


def result_of(forward, claim="causal.no_future", **facts):
    subject = redkey.Decoder(forward, **{"vocab_size": 100, "max_length": 4096} | facts)
    return redkey.check(subject, claims=claim).results[-1]


@pytest.mark.parametrize("block", [64, 128, 512])
def test_a_large_model_is_cut_at_the_edges_of_blocks(block):
    assert result_of(leaking(lambda slot: slot % block == block - 1), **GPT2).verdict == "fail"


def test_a_wide_vocabulary_does_not_shorten_rows():
    assert result_of(leaking(lambda slot: slot > 600), vocab_size=151_936).verdict == "fail"


@pytest.mark.parametrize(("device", "verdict"), [("cpu", "pass"), ("cuda", "fail")])
def test_a_gpu_gives_a_large_model_rows_of_32768(device, verdict, monkeypatch):
    monkeypatch.setattr(budget, "device_type", lambda _: device)
    llama = {"vocab_size": 128_256, "max_length": 131_072, "parameters": {"weight": (8 * 10**9,)}}
    assert result_of(leaking(lambda slot: slot >= 32_767), **llama).verdict == verdict


def test_a_row_crosses_a_declared_edge():
    far = leaking(lambda slot: slot >= 5000)
    assert result_of(far, max_length=32_768).verdict == "pass"
    assert result_of(far, max_length=32_768, edges=[5000]).verdict == "fail"


def test_an_edge_that_costs_too_much_earns_no_pass():
    result = result_of(mean_so_far, max_length=10**6, edges=[500_000])
    assert (result.verdict, "500,000" in result.coverage) == ("inconclusive", True)


def test_far_positions_are_tried_on_a_short_row():
    def forward(ids, positions):
        assert ids.shape[1] < 10_000
        return mean_so_far(ids) + np.tanh(positions.astype(np.float16) * 0)[..., None]

    assert result_of(forward, "output.finite", max_length=60_000).verdict == "pass"
    assert result_of(forward, "output.finite", max_length=131_072).verdict == "fail"


def test_running_out_of_memory_shortens_the_row_and_is_said():
    def within_memory(forward):
        def limited(ids):
            if ids.size > 700:
                raise MemoryError
            return forward(ids)

        return limited

    result = result_of(within_memory(mean_so_far))
    assert (result.verdict, "Memory ran out" in result.coverage) == ("pass", True)
    assert result_of(within_memory(leaking(lambda slot: slot > 200))).verdict == "fail"


@pytest.mark.parametrize(
    ("settings", "edges"),
    [
        ({"sliding_window": 4096, "attention_chunk_size": 8192}, [4096, 8192]),
        ({"sliding_window": 4096, "use_sliding_window": False}, []),
        ({"sliding_window": 512, "layer_types": ["full_attention"]}, []),
        ({"rope_scaling": {"original_max_position_embeddings": 8192}}, [8192]),
        ({"text_config": {"index_topk": 2048}, "vision_config": {"window_size": 112}}, [2048]),
    ],
)
def test_the_edges_that_a_configuration_names(settings, edges):
    assert edges_in(settings) == edges


@pytest.mark.parametrize("width", [4097, 50_257])
def test_folding_loses_no_column(width):
    outputs, none = np.zeros((3, 2, width), np.float32), np.zeros(width, bool)
    outputs[0, 0, 7], outputs[1, 0, -1], outputs[2, 0, width // 2] = 1, 1, np.nan
    narrow = folded(outputs, none, np.zeros(0))
    assert narrow.shape[2] <= 4096
    assert (narrow[:2, 0] != 0).any(axis=1).all()
    assert np.isnan(narrow[2, 0]).any()
    assert not narrow[:, 1].any()


def test_no_model_outlives_its_check():
    class Model:
        def forward(self, ids):
            return mean_so_far(ids)

    alive = weakref.ref(model := Model())
    assert result_of(model.forward, max_length=12).verdict == "pass"
    del model
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize(
    ("error", "longest"), [(MemoryError(), 16), (IndexError("out of memory bank range"), 200)]
)
def test_a_bug_does_not_pass_for_a_lack_of_memory(error, longest):
    def forward(ids):
        if ids.shape[1] > longest:
            raise error
        return mean_so_far(ids)

    assert result_of(forward, "output.shape", max_length=300).verdict == "error"


@pytest.mark.parametrize(("dtype", "verdict"), [(np.float64, "pass"), (np.float16, "fail")])
def test_far_positions_must_tell_neighbours_apart(dtype, verdict):
    def forward(ids, positions):
        angles = positions.astype(dtype)[..., None] * TABLE[0]
        return np.tanh(TABLE[ids] + np.sin(angles)).cumsum(axis=1)

    assert result_of(forward, "positions.given", max_length=60_000).verdict == verdict
