"""llama.cpp's model and contexts, through the C interface that llama-cpp-python exposes."""

import os
from collections import deque
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple
from weakref import finalize

import numpy as np

from redkey_properties.frameworks import import_optional
from redkey_spec.errors import UsageError
from redkey_spec.inputs import Floats, Ids, Mask

MOST_ROWS = 64  # the sequences that one context can hold, in every supported release
LEAST_ROOM = 256  # llama.cpp rounds a context up to this many tokens
_SMALL = 10_000_000  # parameters; below it, threads wait for each other longer than they work
_ERRORS: deque[str] = deque(maxlen=2)  # the last that were logged


class Tokens(NamedTuple):
    """Some rows' next tokens, [B,T] each. llama.cpp has no padding, and gets only the real ones."""

    ids: Ids
    keep: Mask
    positions: Ids

    def rows(self, rows: slice) -> "Tokens":
        return Tokens(self.ids[rows], self.keep[rows], self.positions[rows])


@cache
def library() -> Any:
    """The binding, which from now on keeps its errors for our messages and prints nothing."""
    # Or else a failed assertion would start a debugger, and bury its own line under the stack.
    os.environ.setdefault("GGML_NO_BACKTRACE", "1")
    llama = import_optional("llama_cpp", "gguf")

    def log(_level: int, text: bytes, _data: Any) -> None:
        if b"error" in text or b"failed" in text:
            _ERRORS.append(text.decode(errors="replace").strip())

    llama.redkey_log = llama.llama_log_callback(log)  # C holds no reference that keeps it alive
    llama.llama_log_set(llama.redkey_log, None)
    llama.llama_backend_init()
    return llama


def _logged() -> str:
    errors = "; ".join(_ERRORS) or "it gave no reason"
    _ERRORS.clear()
    return f"{errors:.400}"


class Weights:
    """A file that llama.cpp has loaded."""

    def __init__(self, path: Path) -> None:
        llama = library()
        options = llama.llama_model_default_params()
        options.n_gpu_layers = 0
        self.handle = llama.llama_model_load_from_file(os.fsencode(path), options)
        if not self.handle:
            raise UsageError(
                f"llama.cpp can't load {path} ({_logged()}). Convert or download it again, or "
                "upgrade llama-cpp-python."
            )
        finalize(self, llama.llama_model_free, self.handle)
        self.vocab_size: int = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(self.handle))
        self.width: int = llama.llama_model_n_embd(self.handle)
        self.size: int = llama.llama_model_n_params(self.handle)
        self.has_encoder: bool = llama.llama_model_has_encoder(self.handle)
        self.has_decoder: bool = llama.llama_model_has_decoder(self.handle)


class LlamaContext:
    """Room for so many tokens, of up to MOST_ROWS sequences, which share one cache."""

    def __init__(self, weights: Weights, room: int, causal: bool, pools: bool = False) -> None:
        """If it `pools`, it does so as the file says."""
        self._llama, self._weights, self._causal = (llama := library()), weights, causal
        options = llama.llama_context_default_params()
        options.n_ctx = options.n_batch = room
        if weights.has_encoder or not causal:  # which reads all its tokens in one pass
            options.n_ubatch = room
        options.n_seq_max, options.kv_unified = MOST_ROWS, True
        options.embeddings = not causal
        options.pooling_type = (
            llama.LLAMA_POOLING_TYPE_UNSPECIFIED if pools else llama.LLAMA_POOLING_TYPE_NONE
        )
        # The usual cache and flash attention round to float16, in which small faults would hide.
        options.type_k = options.type_v = llama.GGML_TYPE_F32
        options.flash_attn_type = 0  # older releases lack the field, and have it off
        options.offload_kqv = options.op_offload = False
        threads = 1 if weights.size < _SMALL else min(options.n_threads, os.cpu_count() or 1)
        options.n_threads = options.n_threads_batch = threads
        self._handle = llama.llama_init_from_model(weights.handle, options)
        if not self._handle:
            raise RuntimeError(f"llama.cpp has no context for {room} tokens ({_logged()})")
        self._batch = llama.llama_batch_init(room, 0, 1)
        finalize(self, _free, self._handle, self._batch, weights)

    @property
    def has_cache(self) -> bool:
        """Without one, llama.cpp reads both ways, whatever the file says."""
        return bool(self._llama.llama_get_memory(self._handle))

    def clear(self) -> None:
        if memory := self._llama.llama_get_memory(self._handle):
            self._llama.llama_memory_clear(memory, False)

    def encode(self, tokens: Tokens) -> Floats:
        """The encoder's hidden states [B,T,D]. The decoder reads them from now on."""
        self._run(self._llama.llama_encode, tokens)
        return self._outputs(tokens, logits=False)

    def decode(self, tokens: Tokens) -> Floats:
        """Logits [B,T,V], or hidden states if the context is not causal."""
        self._run(self._llama.llama_decode, tokens)
        return self._outputs(tokens, logits=self._causal)

    def pool(self, tokens: Tokens, width: int) -> Floats:
        """One vector for each row, [B,width]."""
        llama, rows = self._llama, range(len(tokens.ids))
        self.clear()
        self._run(llama.llama_decode if self._weights.has_decoder else llama.llama_encode, tokens)
        vectors = (llama.llama_get_embeddings_seq(self._handle, row) for row in rows)
        return np.stack([np.ctypeslib.as_array(vector, (width,)) for vector in vectors])

    def _run(self, function: Any, tokens: Tokens) -> None:
        batch, keep = self._batch, tokens.keep
        columns = np.nonzero(keep)[0], tokens.ids[keep], tokens.positions[keep]
        for index, (row, token, position) in enumerate(np.transpose(columns).tolist()):
            batch.token[index], batch.pos[index], batch.logits[index] = token, position, True
            batch.n_seq_id[index], batch.seq_id[index][0] = 1, row
        batch.n_tokens = int(keep.sum())
        if status := function(self._handle, batch):
            raise RuntimeError(f"{function.__name__} returned {status} ({_logged()})")

    def _outputs(self, tokens: Tokens, logits: bool) -> Floats:
        llama, weights = self._llama, self._weights
        read = llama.llama_get_logits_ith if logits else llama.llama_get_embeddings_ith
        width = weights.vocab_size if logits else weights.width
        outputs = np.zeros((*tokens.ids.shape, width), np.float32)
        for index, (row, slot) in enumerate(np.argwhere(tokens.keep).tolist()):
            outputs[row, slot] = np.ctypeslib.as_array(read(self._handle, index), (width,))
        return outputs


def _free(context: Any, batch: Any, _weights: Weights) -> None:
    """It is handed the weights so that they outlive the context."""
    library().llama_batch_free(batch)
    library().llama_free(context)
