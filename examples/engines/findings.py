"""What redkey found in the engines, shown without redkey.

    python examples/engines/findings.py ENGINE...

Each engine runs a tiny checkpoint of transformers through its own interface, once with the usual
options, as a control, and once with one of them moved. ENGINE is llama_cpp, ctranslate2 or
optimum; int8 gives the error of CTranslate2's int8 on this processor.
"""

import sys
from contextlib import redirect_stderr
from io import StringIO
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import torch
from checkpoints import VOCAB, WORDS, save
from converters import model_type, to_ctranslate2, to_gguf, to_onnx

IDS = np.random.default_rng(0).integers(4, VOCAB, 32).tolist()  # a T5's source too
TARGET = [0, *IDS[:7]]


def llama_cpp(folder):
    import llama_cpp

    path = str(to_gguf(folder))
    with redirect_stderr(StringIO()):  # its remarks on the size of the context
        engine = llama_cpp.Llama(path, n_ctx=64, logits_all=True, verbose=False)
    if model_type(folder) == "t5":
        source = (llama_cpp.llama_token * len(IDS))(*IDS)
        llama_cpp.llama_encode(engine.ctx, llama_cpp.llama_batch_get_one(source, len(IDS)))
    engine.eval(ids := TARGET if model_type(folder) == "t5" else IDS)
    return engine.scores[: len(ids)].copy()


def ctranslate2(folder, quantization=None):
    import ctranslate2

    path = str(to_ctranslate2(folder, quantization))
    if model_type(folder) != "t5":
        return np.array(ctranslate2.Generator(path).forward_batch([IDS]))[0]
    source, prefix = ([WORDS[token] for token in ids] for ids in (IDS, TARGET[1:]))
    options = {"beam_size": 1, "max_decoding_length": len(TARGET), "min_decoding_length": 0}
    translator = ctranslate2.Translator(path)
    (result,) = translator.translate_batch([source], [prefix], return_logits_vocab=True, **options)
    return np.array([np.array(step) for step in result.logits[0]])


def optimum(folder):
    import onnxruntime

    session, ids = onnxruntime.InferenceSession(to_onnx(folder)), np.array([IDS])
    offers = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    offers["position_ids"] = np.arange(len(IDS))[None]
    feed = {each.name: offers[each.name] for each in session.get_inputs()}
    return session.run(["logits"], feed)[0][0]


class Finding(NamedTuple):
    families: str
    about: str
    moved: dict
    usual: dict | None = None  # the control's options, if not the family's


def scaling(kind, **numbers):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 1e4, "factor": 4.0, **numbers}}


def llama3(length):
    bands = {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    return scaling("llama3", original_max_position_embeddings=length, **bands)


WINDOW = {"sliding_window": 7}
QWEN_WINDOW = WINDOW | {"use_sliding_window": True, "max_window_layers": 0}
UNTIED = {"tie_word_embeddings": False}
CAP, DISTANCE = "attn_logit_softcapping", "relative_attention_max_distance"
GEMMA2_ROTATION = [
    Finding("gemma2", "rope_theta", {"rope_theta": 100.0}),
    Finding("gemma2", "linear scaling", scaling("linear")),
    Finding("gemma2", "llama3 scaling", llama3(32)),
    Finding("gemma2", "YaRN scaling", scaling("yarn", original_max_position_embeddings=16)),
]
PATTERN = WINDOW | {"layer_types": ["full_attention", "sliding_attention"]}

FINDINGS = {
    llama_cpp: [
        Finding("t5", "the tied head's rescale", {}, UNTIED),
        Finding("t5", DISTANCE, UNTIED | {DISTANCE: 20}, UNTIED),
        Finding("mistral mixtral", "sliding_window", WINDOW),
        Finding("qwen2 qwen3", "sliding_window", QWEN_WINDOW),
        Finding("llama mistral mixtral", "llama3's original length", llama3(32), llama3(8192)),
        Finding("qwen2 qwen3", "llama3 scaling", llama3(32)),
        Finding("gemma2", "query_pre_attn_scalar", {"query_pre_attn_scalar": 160}),
        Finding("gemma2", "layer_types", PATTERN, WINDOW),
        Finding("gemma2", "an untied head", UNTIED),
        *GEMMA2_ROTATION,
    ],
    ctranslate2: [
        Finding("gpt2", "layer_norm_epsilon", {"layer_norm_epsilon": 1e-2}),
        Finding("t5", "layer_norm_epsilon", {"layer_norm_epsilon": 0.1}),
        Finding("qwen2 qwen3", "sliding_window", QWEN_WINDOW),
        Finding("gemma2", "attention_bias", {"attention_bias": True}),
        *GEMMA2_ROTATION,
        Finding("mistral", "a row longer than sliding_window", WINDOW),
        Finding("llama qwen2", "head_dim", {"head_dim": 24}),
    ],
    optimum: [
        Finding("gemma2", CAP, {CAP: 1.0}, {CAP: None}),
    ],
}


def int8(folder):
    return ctranslate2(folder, "int8")


def gap(engine, family, options=None):
    """The RMS of the difference from transformers' logits, over theirs. Infinite if it raises."""
    with TemporaryDirectory() as folder, torch.no_grad():
        model = save(folder, family, **options or {})
        target = {"decoder_input_ids": torch.tensor([TARGET])} if family == "t5" else {}
        due = model(torch.tensor([IDS]), **target).logits[0].numpy()
        try:
            return float(np.linalg.norm(engine(folder) - due) / np.linalg.norm(due))
        except ValueError as error:
            print(f"{engine.__name__} raised: {error}")
            return np.inf


if __name__ == "__main__":
    for engine in (each for each in FINDINGS if each.__name__ in sys.argv[1:]):
        for families, about, moved, usual in FINDINGS[engine]:
            for family in families.split():
                control, found = gap(engine, family, usual), gap(engine, family, moved)
                print(f"{engine.__name__} {family}, {about}: {found:.1e} (control {control:.1e})")
    if "int8" in sys.argv[1:]:
        print(f"int8 llama: {gap(int8, 'llama'):.1e}")
