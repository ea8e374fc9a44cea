"""GGUF files as targets. They are written here, with random weights and no tokenizer."""

import sys

import numpy as np
import pytest

import redkey
from redkey.targets.loading import Loading, load

pytestmark = pytest.mark.engine

VOCAB, LENGTH, WIDTH, HEADS, LAYERS, BUCKETS = 48, 40, 64, 2, 2, 8


def projections(prefix, *names, bias=False):
    shapes = {f"{prefix}{name}.weight": (WIDTH, WIDTH) for name in names}
    return shapes | ({f"{prefix}{name}.bias": (WIDTH,) for name in names} if bias else {})


def norms(prefix, *names, bias=False):
    return {f"{prefix}{name}.{part}": (WIDTH,) for name in names for part in PARTS[: 1 + bias]}


PARTS = ("weight", "bias")
QKV, FFN = ("attn_q", "attn_k", "attn_v"), ("ffn_up", "ffn_down")


def shapes_of(architecture):
    """The tensors that llama.cpp expects, with a feed-forward network as wide as the model."""
    shapes = {"token_embd.weight": (VOCAB, WIDTH)}
    positions = {"position_embd.weight": (LENGTH, WIDTH)}
    for block in (f"blk.{layer}." for layer in range(LAYERS)):
        if architecture in ("llama", "llama-embed", "eurobert", "llada", "gemma-embedding"):
            shapes |= norms("", "output_norm") | norms(block, "attn_norm", "ffn_norm")
            shapes |= projections(block, *QKV, "attn_output", "ffn_gate", *FFN)
            if architecture == "gemma-embedding":
                shapes |= norms(block, "post_attention_norm", "post_ffw_norm")
                shapes |= {f"{block}attn_{x}_norm.weight": (WIDTH // HEADS,) for x in "qk"}
        elif architecture == "modern-bert":
            shapes |= norms("", "token_embd_norm", "output_norm")
            shapes |= norms(block, "attn_norm", "ffn_norm")
            shapes |= projections(block, "attn_output", "ffn_down")
            shapes |= {f"{block}attn_qkv.weight": (3 * WIDTH, WIDTH)}
            shapes |= {f"{block}ffn_up.weight": (2 * WIDTH, WIDTH)}
        elif architecture == "gpt2":
            shapes |= positions | norms("", "output_norm", bias=True)
            shapes |= norms(block, "attn_norm", "ffn_norm", bias=True)
            shapes |= projections(block, "attn_output", *FFN, bias=True)
            shapes |= {f"{block}attn_qkv.weight": (3 * WIDTH, WIDTH)}
            shapes |= {f"{block}attn_qkv.bias": (3 * WIDTH,)}
        elif architecture == "bert":
            shapes |= positions | norms("", "token_embd_norm", bias=True)
            shapes |= {"token_types.weight": (2, WIDTH)}
            shapes |= norms(block, "attn_output_norm", "layer_output_norm", bias=True)
            shapes |= projections(block, *QKV, "attn_output", *FFN, bias=True)
        else:
            for stack in ("enc.", "dec.")[: 1 + (architecture == "t5")]:
                shapes |= norms(stack, "output_norm") | norms(
                    stack + block, "attn_norm", "ffn_norm"
                )
                shapes |= projections(stack + block, *QKV, "attn_o", *FFN)
                shapes |= {f"{stack}blk.0.attn_rel_b.weight": (BUCKETS, HEADS)}
            if architecture == "t5":
                shapes |= norms(f"dec.{block}cross_", "attn_norm")
                shapes |= projections(f"dec.{block}cross_", *QKV, "attn_o")
    return shapes


def write(path, architecture="llama", matrices="F32", settings=None, zero=None, **options):
    import gguf

    writer, rng = gguf.GGUFWriter(path, architecture, **options), np.random.default_rng(0)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(VOCAB)
    writer.add_eos_token_id(1)
    writer.add_token_type_count(2)
    writer.add_context_length(LENGTH)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(WIDTH)
    writer.add_block_count(LAYERS)
    writer.add_head_count(HEADS)
    writer.add_layer_norm_eps(1e-5)
    writer.add_layer_norm_rms_eps(1e-5)
    for setting, value in (settings or {}).items():
        getattr(writer, f"add_{setting}")(value)
    if architecture.startswith("t5"):
        writer.add_relative_attn_buckets_count(BUCKETS)
        writer.add_decoder_start_token_id(0)
    for name, shape in shapes_of(architecture).items():
        weight = rng.standard_normal(shape, np.float32)
        weight *= 1 if "embd.w" in name or "rel_b" in name else WIDTH**-0.5
        weight *= 0.2 if architecture.startswith("t5") and "attn_q" in name else 1  # unscaled
        weight += "norm.weight" in name
        weight *= name != zero
        kind = gguf.GGMLQuantizationType[matrices if shape == (WIDTH, WIDTH) else "F32"]
        writer.add_tensor(name, gguf.quantize(weight, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.fixture
def path(tmp_path):
    for module in ("gguf", "llama_cpp"):
        pytest.importorskip(module)
    return tmp_path / "model.gguf"


def subject_of(path, **declared):
    return load(str(path), Loading(declared))[0]


def passed(subject):
    report = redkey.check(subject)
    assert report.ok, str(report)
    return {result.claim for result in report.results if result.verdict == "pass"}


@pytest.mark.parametrize(
    ("architecture", "kind", "precision", "claims"),
    [
        ("llama", redkey.Decoder, None, {"cache.steps", "batch.alone", "padding.alone"}),
        ("gpt2", redkey.Decoder, "float16", {"cache.steps", "causal.reads_past"}),
        ("bert", redkey.Encoder, "float16", {"bidirectional.both_sides", "padding.alone"}),
        ("eurobert", redkey.Encoder, "float16", {"bidirectional.both_sides"}),
        ("llada", redkey.Encoder, "float16", {"bidirectional.both_sides"}),
        ("t5encoder", redkey.Encoder, "float16", {"bidirectional.both_sides"}),
        ("t5", redkey.EncoderDecoder, "float16", {"cache.chunks", "cross.whole_source"}),
    ],
)
def test_a_file_conforms(path, architecture, kind, precision, claims):
    subject = subject_of(write(path, architecture))
    assert (type(subject), subject.vocab_size, subject.max_length) == (kind, VOCAB, LENGTH)
    assert subject.precision == precision
    assert 1 in subject.reserved_ids
    assert passed(str(path)) >= claims


@pytest.mark.parametrize(
    ("matrices", "precision"),
    [("F16", "float16"), ("BF16", "bfloat16"), ("Q8_0", "int8-blocks"), ("Q4_0", "int4")],
)
def test_a_smaller_format_conforms(path, matrices, precision):
    subject = subject_of(write(path, matrices=matrices))
    assert subject.precision == precision
    assert passed(subject) >= {"causal.no_future", "causal.reads_past"}


def test_logits_are_those_that_the_binding_gives(path):
    from llama_cpp import Llama

    ids = np.random.default_rng(0).integers(VOCAB, size=(70, 9))  # more rows than a context holds
    outputs = subject_of(write(path)).forward(ids)
    usual = Llama(str(path), n_ctx=LENGTH, logits_all=True, verbose=False)
    for row in (0, 69):
        usual.reset()
        usual.eval(ids[row].tolist())
        np.testing.assert_allclose(outputs[row], usual.scores[:9], atol=0.05)


def test_a_step_decodes_only_its_own_tokens_until_the_context_must_grow(path, monkeypatch):
    import llama_cpp

    subject, sizes, decode = subject_of(write(path)), [], llama_cpp.llama_decode
    ids = np.random.default_rng(0).integers(VOCAB, size=(8, 34))
    whole = subject.forward(ids)

    def counted(context, batch):
        sizes.append(batch.n_tokens)
        return decode(context, batch)

    monkeypatch.setattr(llama_cpp, "llama_decode", counted)
    _, state = subject.step(ids[:, :31], None)
    for slot in (31, 32, 33):
        outputs, state = subject.step(ids[:, [slot]], state)
        np.testing.assert_allclose(outputs[:, 0], whole[:, slot], atol=1e-3)
    assert sizes == [248, 8, 248, 8, 8, 8]  # the first context has room for 256


@pytest.mark.parametrize(
    ("architecture", "unlimited"), [("gemma-embedding", 1), ("modern-bert", 0)]
)
@pytest.mark.parametrize(("span", "window"), [(8, 5), (9, 5)])
def test_a_window_that_spans_both_sides_is_halved(path, architecture, unlimited, span, window):
    settings = {"sliding_window": span, "sliding_window_pattern": 2}
    write(path, architecture, settings=settings, zero=f"blk.{unlimited}.attn_output.weight")
    subject = subject_of(path)
    assert (type(subject), subject.window) == (redkey.Encoder, window)
    ids = np.full((2, LENGTH), 3)
    ids[1, 20] = 4
    moved = np.flatnonzero(np.ptp(subject.forward(ids), axis=0).max(axis=1) > 1e-4) - 20
    assert [moved.min(), moved.max()] == [1 - window, window - 1]
    assert "bidirectional.both_sides" in passed(subject)


@pytest.mark.parametrize("architecture", ["llama", "llama-embed"])
def test_a_llama_that_is_said_not_to_be_causal_is_an_encoder(path, architecture):
    subject = subject_of(write(path, architecture, settings={"causal_attention": False}))
    assert "bidirectional.both_sides" in passed(subject)


def test_an_encoder_that_llama_cpp_would_run_with_a_mask_fails(path):
    report = redkey.check(subject_of(write(path, "llama-embed")))
    assert {r.claim for r in report.results if r.verdict.broken} == {"bidirectional.both_sides"}


def test_a_file_that_is_not_causal_fails_as_a_decoder(path):
    report = redkey.check(redkey.Decoder(subject_of(write(path, "bert")).forward, **SIZES))
    assert {result.claim for result in report.results if result.verdict == "fail"} == {
        "causal.no_future"
    }


SIZES = {"vocab_size": VOCAB, "max_length": LENGTH, "precision": "float16"}


def test_declarations_override_the_file(path):
    subject = subject_of(write(path), max_length=12, vocab_size=30, precision="int8")
    assert (subject.max_length, subject.vocab_size, subject.precision) == (12, 30, "int8")
    assert subject_of(path, kind="encoder").forward(np.array([[3, 4]])).shape == (1, 2, WIDTH)
    with pytest.raises(redkey.UsageError, match=r"kind is encoder-decoder, but .* one stack"):
        subject_of(path, kind="encoder-decoder")


def test_every_part_of_a_split_file_is_read(path):
    write(path, matrices="Q4_0", split_max_tensors=10, small_first_shard=True)
    first, *_, last = sorted(path.parent.iterdir())
    assert subject_of(first).precision == "int4"
    last.unlink()
    with pytest.raises(redkey.UsageError, match=f"no file .*{last.name}"):
        subject_of(first)


def test_the_engine_prints_nothing(path, capfd):
    subject_of(write(path)).forward(np.array([[3, 4]]))
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (lambda data: b"", "damaged"),
        (lambda data: b"version https://git-lfs", "damaged"),
        (lambda data: data[:200], "damaged"),
        (lambda data: data[:-200], "damaged"),
        (lambda data: data.replace(b"llama", b"lemur"), "unknown model architecture: 'lemur'"),
        (lambda data: data.replace(b"ffn_up", b"ffn_on"), r"can't load.*ffn_up"),
        (lambda data: data.replace(b"token_embd", b"patch_embd"), "no text model"),
    ],
)
def test_a_file_that_can_not_be_run_is_refused(path, damage, complaint):
    path.write_bytes(damage(write(path).read_bytes()))
    with pytest.raises(redkey.UsageError, match=complaint):
        subject_of(path)


def test_a_missing_extra_is_named(path, monkeypatch):
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(redkey.UsageError, match=r"\[gguf\]"):
        subject_of(path)
