"""ONNX graphs as subjects. The graphs are exported here, from a few lines of torch."""

import json
import sys
import warnings

import numpy as np
import pytest

import redkey

pytestmark = pytest.mark.peer

VOCAB, LENGTH, WIDTH = 40, 24, 16
PAST = ["past_key_values.0.key", "past_key_values.0.value"]
SOURCE_PAST = "past_key_values.0.encoder.key"
CACHED = ["input_ids", "attention_mask", "position_ids", *PAST]
BERT = ["input_ids", "attention_mask", "token_type_ids"]


@pytest.fixture(autouse=True)
def peers():
    for module in ("onnx", "onnxruntime", "torch"):
        pytest.importorskip(module)


def export(path, names, *, causal=True, fault="", whole="int64", real="float32", segments=2):
    """One layer of attention that takes these inputs, and reads a source if it is given one."""
    import torch

    torch.manual_seed(0)

    def attend(query, key, value, visible):  # [B,1,T,D], [B,1,K,D] twice, [B,1,T,K]
        scores = (query @ key.transpose(2, 3) / WIDTH**0.5).masked_fill(~visible, -1e4)
        return scores.softmax(-1) @ value

    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            sizes = (VOCAB, LENGTH, segments)
            self.wte, self.wpe, self.types = (torch.nn.Embedding(n, WIDTH) for n in sizes)
            self.qkv, self.head = torch.nn.Linear(WIDTH, 3 * WIDTH), torch.nn.Linear(WIDTH, VOCAB)

        def embed(self, ids, positions=None):
            slots = torch.arange(ids.shape[1]) if positions is None else positions
            return self.wte(ids) + self.wpe(slots)

        def forward(self, *values):
            given = dict(zip(names, values, strict=True))
            source, source_keep = map(
                given.get, ("encoder_hidden_states", "encoder_attention_mask")
            )
            if "decoder_input_ids" in given:
                source, source_keep = self.embed(given["input_ids"]), given.pop("attention_mask")
            ids = given.get("decoder_input_ids", given["input_ids"])
            hidden = self.embed(ids, given.get("position_ids"))
            if "token_type_ids" in given:
                hidden = hidden + self.types(given["token_type_ids"])
            query, key, value = self.qkv(hidden[:, None]).chunk(3, -1)
            if PAST[0] in given:
                key = torch.cat([given[PAST[0]], key], 2)
                value = torch.cat([given[PAST[1]], value], 2)
            cached = 0 if fault == "mask ignores the cache" else key.shape[2] - ids.shape[1]
            ahead = torch.arange(key.shape[2]) - torch.arange(ids.shape[1])[:, None] - cached
            visible = ahead <= (int(fault == "peeks") if causal else LENGTH)
            if "attention_mask" in given:
                floor = -1 if fault == "reads padding" else 0
                visible = visible & (given["attention_mask"][:, None, None] > floor)
            read, presents = attend(query, key, value, visible), [key, value]
            if source is not None:
                source = source[:, None]
                if "use_cache_branch" in given:  # as in a merged graph: the source is read once
                    fresh = source[:, :, : LENGTH * (1 - given["use_cache_branch"].long()[0])]
                    source = torch.cat([given[SOURCE_PAST], fresh], 2)
                    presents.append(fresh)
                read = read + attend(query, source, source, source_keep[:, None, None] > 0)
            hidden = hidden + read[:, 0]
            return hidden[:, 0], hidden, self.head(hidden), *presents

    whole, real = getattr(torch, whole), getattr(torch, real)
    examples = dict.fromkeys(names, torch.zeros(2, 3, dtype=whole))
    examples["encoder_hidden_states"] = torch.zeros(2, 3, WIDTH)
    axes = {name: {0: "batch", 1: f"length of {name}"} for name in names}
    outputs = ["pooled", "last_hidden_state", "logits" if causal else "other"]
    examples["use_cache_branch"], axes["use_cache_branch"] = torch.tensor([False]), {}
    for name in filter(lambda name: name.startswith("past"), names):
        examples[name], axes[name] = torch.zeros(2, 1, 0, WIDTH), {0: "batch", 2: f"{name} length"}
        outputs.append(name.replace("past_key_values", "present"))
    with warnings.catch_warnings(action="ignore"):  # the exporter that needs no onnxscript is old
        torch.onnx.export(
            Layer().to(real).eval(),
            tuple(examples[name].clone() for name in names),
            path,
            input_names=names,
            output_names=outputs,
            dynamic_axes=axes,
            dynamo=False,
        )
    return path


def passed(subject):
    report = redkey.check(subject, profile="quick")
    assert report.ok, str(report)
    return {result.claim for result in report.results if result.verdict == "pass"}


@pytest.fixture
def path(tmp_path):
    (tmp_path / "onnx").mkdir()
    return tmp_path / "onnx" / "model.onnx"


@pytest.mark.parametrize("whole", ["int32", "int64"])
def test_an_encoder_needs_no_declaration(path, whole):
    subject = redkey.from_onnx(export(path, BERT, causal=False, whole=whole))
    assert (type(subject), subject.vocab_size, subject.max_length) == (redkey.Encoder, 40, 24)
    assert subject.forward(np.array([[1, 2]])).shape == (1, 2, WIDTH)
    assert passed(subject) >= {"bidirectional.both_sides", "padding.alone", "segments.matter"}


def test_a_graph_with_a_cache_is_a_decoder_with_step(path):
    subject = redkey.from_onnx(export(path, CACHED))
    assert subject.forward(np.array([[1, 2]])).shape == (1, 2, VOCAB)
    assert subject.padding == "both"
    assert passed(subject) >= {"causal.no_future", "cache.chunks", "padding.alone"}


def test_an_encoder_decoder_in_one_graph(path):
    export(path, ["input_ids", "attention_mask", "decoder_input_ids"])
    assert any(claim.startswith("cross.") for claim in passed(str(path)))


def test_an_encoder_decoder_in_two_graphs(path):
    names = ["input_ids", "position_ids", "encoder_hidden_states", "encoder_attention_mask", *PAST]
    names += [SOURCE_PAST, "use_cache_branch"]
    decoder = export(path.with_name("decoder_model_merged.onnx"), names)
    with pytest.raises(redkey.UsageError, match="no encoder lies beside it"):
        redkey.from_onnx(decoder)
    export(path.with_name("encoder_model.onnx"), BERT[:2], causal=False)
    assert passed(str(decoder)) >= {"bidirectional.both_sides", "cache.steps"}


@pytest.mark.parametrize(
    ("fault", "claim"),
    [
        ("peeks", "causal.no_future"),
        ("reads padding", "padding.unread"),
        ("mask ignores the cache", "cache.steps"),
    ],
)
def test_a_faulty_decoder_fails(path, fault, claim):
    report = redkey.check(str(export(path, CACHED, fault=fault)), claims=claim)
    assert [result.verdict for result in report.results] == ["fail"]


def test_a_quantised_graph_is_int8(path):
    from onnxruntime.quantization import quantize_dynamic

    quantize_dynamic(export(path, CACHED), quantised := path.with_name("small.onnx"))
    subject = redkey.from_onnx(quantised)
    assert (subject.precision, subject.vocab_size, subject.max_length) == ("int8", 40, 24)
    assert "causal.no_future" in passed(subject)
    assert redkey.from_onnx(path).precision is None


def test_a_half_graph_is_float16(path):
    subject = redkey.from_onnx(export(path, BERT, causal=False, real="float16"))
    assert subject.precision == "float16"
    assert "padding.unread" in passed(subject)


def test_one_segment_is_not_offered(path):
    assert not redkey.from_onnx(export(path, BERT, segments=1)).accepts("forward", "segments")


def test_declarations_override_the_config_which_overrides_the_graph(path):
    export(path, ["input_ids"])
    with pytest.raises(redkey.UsageError, match="--declare kind=encoder or kind=decoder"):
        redkey.from_onnx(path)
    settings = {"architectures": ["LlamaForCausalLM"], "n_positions": 20.0, "vocab_size": 33}
    (path.parents[1] / "config.json").write_text(json.dumps(settings | {"pad_token_id": 0}))
    subject = redkey.from_onnx(path)
    assert (type(subject), subject.vocab_size, subject.max_length) == (redkey.Decoder, 33, 20)
    assert (subject.pad_id, subject.special_ids) == (None, [0])
    subject = redkey.from_onnx(path, kind="encoder", max_length=9)
    assert (type(subject), subject.max_length) == (redkey.Encoder, 9)
    path.with_name("config.json").write_text('{"n_positions": "20"}')
    with pytest.raises(redkey.UsageError, match="n_positions must be a whole number, not '20'"):
        redkey.from_onnx(path)


def test_a_chunk_is_declared_or_read_from_the_config(path):
    export(path, CACHED)
    assert redkey.from_onnx(path, chunk=6).chunk == 6
    for last, chunk in (("chunked_attention", 4), ("full_attention", None)):
        settings = {"attention_chunk_size": 4, "layer_types": ["chunked_attention", last]}
        path.with_name("config.json").write_text(json.dumps(settings))
        assert redkey.from_onnx(path).chunk == chunk


@pytest.mark.parametrize(
    ("settings", "length"),
    [
        ({"model_type": "roberta", "max_position_embeddings": 514, "pad_token_id": 1}, 512),
        ({"is_encoder_decoder": True, "max_position_embeddings": 1024, "pad_token_id": 1}, 1024),
        ({"is_encoder_decoder": True, "relative_attention_num_buckets": 32}, 512),
    ],
)
def test_the_length_of_each_line_of_encoders(path, settings, length):
    export(path, BERT[:2], causal=False).with_name("config.json").write_text(json.dumps(settings))
    subject = redkey.from_onnx(path)
    assert (type(subject), subject.max_length) == (redkey.Encoder, length)


def identity(path, inputs, output="float[B,T,1] logits", step="Unsqueeze(real, axes)"):
    import onnx

    text = f"""<ir_version: 9, opset_import: ["": 17]> model ({inputs}) => ({output})
        <int64[1] axes = {{2}}, int64[2] both = {{2, 3}}>
        {{ real = Cast<to=1>(input_ids)  logits = {step} }}"""
    onnx.save(onnx.parser.parse_model(text), path)
    return path


IDS = "int64[B,T] input_ids"
REFUSED = {
    r"has shape \[1, 8\].*dynamic": ("int64[1,8] input_ids",),
    "'attn_mask'.*Did you mean attention_mask": (f"{IDS}, int64[B,T] attn_mask",),
    "encoder_attention_mask has no clear meaning": (f"{IDS}, bool[B,S] encoder_attention_mask",),
    "no output present_0": (f"{IDS}, float[2,B,1,P,4] past_0",),
    r"no output for each token or each row, only logits \[": (
        *(IDS, "float[B,T,1,1] logits"),
        "Unsqueeze(real, both)",
    ),
    "--declare vocab_size=N": (IDS,),
}


@pytest.mark.parametrize("complaint", REFUSED)
def test_an_unfit_graph_is_refused(path, complaint):
    with pytest.raises(redkey.UsageError, match=complaint):
        redkey.from_onnx(identity(path, *REFUSED[complaint]), kind="decoder")


@pytest.mark.parametrize(
    ("kind", "complaint"), [("decodr", "Did you mean decoder"), ("encoder", "inputs of a decoder")]
)
def test_a_wrong_kind_is_refused(path, kind, complaint):
    with pytest.raises(redkey.UsageError, match=complaint):
        redkey.from_onnx(export(path, CACHED), kind=kind)


def test_a_missing_or_damaged_file_is_refused(path):
    with pytest.raises(redkey.UsageError, match="There is no file"):
        redkey.from_onnx(path)
    for damaged in (identity(path, IDS).read_bytes()[:50], b"", b"version https://git-lfs"):
        path.write_bytes(damaged)
        with pytest.raises(redkey.UsageError, match="Export or download it again"):
            redkey.from_onnx(path)


def test_a_missing_extra_is_named(path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(redkey.UsageError, match=r"\[onnx\]"):
        redkey.from_onnx(path)


@pytest.mark.slow
@pytest.mark.parametrize(("file", "precision"), [("model", None), ("model_quantized", "int8")])
def test_a_published_encoder_conforms(file, precision):
    hub = pytest.importorskip("huggingface_hub")
    hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "config.json")
    subject = redkey.from_onnx(hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}.onnx"))
    assert (subject.precision, subject.max_length, subject.pad_id) == (precision, 512, 0)
    assert passed(subject) >= {"bidirectional.both_sides", "padding.unread"}
