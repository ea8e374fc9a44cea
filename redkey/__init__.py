"""The conformance suite and property lab for BERT, GPT and T5 implementations.

The names below are the public interface. They load on first use, because pytest imports this
package in every run of the environment that it is installed in.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from redkey import lab as lab
    from redkey import ops as ops
    from redkey import strategies as strategies
    from redkey.api.check import check as check
    from redkey.own.claims import claim as claim
    from redkey.pytest.suite import tests as tests
    from redkey_properties.adapters.ctranslate2_folder.subject import (
        from_ctranslate2 as from_ctranslate2,
    )
    from redkey_properties.adapters.gguf_file.subject import from_gguf as from_gguf
    from redkey_properties.adapters.hf.subject import from_transformers as from_transformers
    from redkey_properties.adapters.hf.trainer import from_trainer as from_trainer
    from redkey_properties.adapters.onnx.subject import from_onnx as from_onnx
    from redkey_properties.adapters.process.subject import from_process as from_process
    from redkey_properties.adapters.recorded.subject import recorded_batches as recorded_batches
    from redkey_properties.adapters.reference import reference as reference
    from redkey_properties.adapters.server import from_server as from_server
    from redkey_properties.data.helpers import (
        labels_from_positions as labels_from_positions,
    )
    from redkey_properties.data.helpers import row_by_row as row_by_row
    from redkey_properties.reference.server import reference_server as reference_server
    from redkey_properties.subjects.attention import Attention as Attention
    from redkey_properties.subjects.batches import Batches as Batches
    from redkey_properties.subjects.data import Denoiser as Denoiser
    from redkey_properties.subjects.data import Loss as Loss
    from redkey_properties.subjects.data import Masker as Masker
    from redkey_properties.subjects.data import NextTokenBatcher as NextTokenBatcher
    from redkey_properties.subjects.data import PairSampler as PairSampler
    from redkey_properties.subjects.data import SpanCorrupter as SpanCorrupter
    from redkey_properties.subjects.learner import Learner as Learner
    from redkey_properties.subjects.models import Decoder as Decoder
    from redkey_properties.subjects.models import Encoder as Encoder
    from redkey_properties.subjects.models import EncoderDecoder as EncoderDecoder
    from redkey_properties.subjects.models import Pooled as Pooled
    from redkey_properties.subjects.operation import Operation as Operation
    from redkey_properties.subjects.port import Port as Port
    from redkey_properties.subjects.sampler import Sampler as Sampler
    from redkey_properties.subjects.text import TextModel as TextModel
    from redkey_properties.subjects.text import Tokenizer as Tokenizer
    from redkey_reports.explain.explanation import explain as explain
    from redkey_reports.report import Report as Report
    from redkey_spec.errors import UsageError as UsageError
    from redkey_spec.results import Result as Result
    from redkey_spec.results import Verdict as Verdict

_HOMES = {
    "redkey_properties.adapters.ctranslate2_folder.subject": "from_ctranslate2",
    "redkey_properties.data.helpers": "labels_from_positions row_by_row",
    "redkey_properties.adapters.gguf_file.subject": "from_gguf",
    "redkey_properties.adapters.hf.subject": "from_transformers",
    "redkey_properties.adapters.hf.trainer": "from_trainer",
    "redkey_properties.adapters.onnx.subject": "from_onnx",
    "redkey_properties.adapters.process.subject": "from_process",
    "redkey_properties.adapters.recorded.subject": "recorded_batches",
    "redkey_properties.adapters.reference": "reference",
    "redkey_properties.adapters.server": "from_server",
    "redkey_properties.reference.server": "reference_server",
    "redkey.api.check": "check",
    "redkey.own.claims": "claim",
    "redkey.pytest.suite": "tests",
    "redkey_reports.explain.explanation": "explain",
    "redkey_reports.report": "Report",
    "redkey_properties.subjects.attention": "Attention",
    "redkey_properties.subjects.batches": "Batches",
    "redkey_properties.subjects.data": (
        "Denoiser Loss Masker NextTokenBatcher PairSampler SpanCorrupter"
    ),
    "redkey_spec.errors": "UsageError",
    "redkey_properties.subjects.learner": "Learner",
    "redkey_properties.subjects.models": "Decoder Encoder EncoderDecoder Pooled",
    "redkey_properties.subjects.text": "TextModel Tokenizer",
    "redkey_properties.subjects.operation": "Operation",
    "redkey_properties.subjects.port": "Port",
    "redkey_properties.subjects.sampler": "Sampler",
    "redkey_spec.results": "Result Verdict",
}
_HOME_OF = {name: home for home, names in _HOMES.items() for name in names.split()}
_MODULES = ("lab", "ops", "strategies")
__all__ = sorted([*_HOME_OF, *_MODULES])


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f"redkey.{name}")
    if name not in _HOME_OF:
        raise AttributeError(f"module 'redkey' has no attribute {name!r}")
    return getattr(import_module(_HOME_OF[name]), name)


def __dir__() -> list[str]:
    return __all__
