"""Each engine's own converter, from a Hugging Face folder. Nothing here uses redkey.

They are called in this process, since a new one would import torch again for every checkpoint.
"""

import gc
import json
import logging
import warnings
from contextlib import redirect_stderr
from io import StringIO
from pathlib import Path

import transformers

logging.disable(logging.WARNING)
transformers.logging.disable_progress_bar()


def model_type(folder):
    return json.loads(Path(folder, "config.json").read_text())["model_type"]


def to_gguf(folder, outtype="ALL_F32"):
    """What llama.cpp's convert_hf_to_gguf.py does."""
    import conversion
    import gguf

    folder, family = Path(folder), model_type(folder)
    if family in ("bert", "roberta"):  # it takes only their bodies
        body = transformers.AutoModel.from_pretrained(folder)
        body.save_pretrained(folder := folder / "body")
    architecture = json.loads((folder / "config.json").read_text())["architectures"][0]
    converter = conversion.get_model_class(architecture)

    class WithoutTokenizer(converter):
        model_arch = converter.model_arch

        def set_vocab(self):
            self.gguf_writer.add_tokenizer_model("none")
            self.gguf_writer.add_vocab_size(self.hparams["vocab_size"])
            self.gguf_writer.add_token_type_count(self.hparams.get("type_vocab_size", 1))

    # Other than SentencePiece's, it knows only published tokenizers, by a hash. Ids need none.
    has_one = (folder / "tokenizer.model").exists() and family not in ("bert", "roberta", "gpt2")
    chosen = converter if has_one else WithoutTokenizer
    path = folder / f"{outtype}.gguf"
    with redirect_stderr(StringIO()):  # its progress bar
        chosen(folder, gguf.LlamaFileType[outtype], path, eager=True).write()
    return path


def quantise(path, kind):
    """What llama-quantize does, for a kind such as Q4_K_M."""
    import llama_cpp

    options, output = llama_cpp.llama_model_quantize_default_params(), path.with_stem(kind)
    options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    if llama_cpp.llama_model_quantize(bytes(path), bytes(output), options):
        raise RuntimeError(f"llama.cpp can't quantise {path} to {kind}")
    return output


def to_ctranslate2(folder, quantization=None):
    """What ct2-transformers-converter does."""
    from ctranslate2.converters import TransformersConverter

    gc.freeze()  # it collects after each layer, which would walk through all of torch's objects
    output = Path(folder, f"ctranslate2-{quantization}")
    TransformersConverter(str(folder)).convert(str(output), quantization=quantization)
    return output


def to_onnx(folder):
    """What `optimum-cli export onnx` does. Of an encoder-decoder, it returns the decoder."""
    from optimum.exporters.onnx import main_export

    tasks = dict.fromkeys(("bert", "roberta"), "fill-mask")
    tasks |= dict.fromkeys(("t5", "bart"), "text2text-generation")
    task, output = tasks.get(model_type(folder), "text-generation"), Path(folder, "onnx")
    with warnings.catch_warnings(action="ignore"):  # of tracing
        main_export(str(folder), output, task=task, do_validation=False)
    return output / ("decoder_model.onnx" if task == "text2text-generation" else "model.onnx")
