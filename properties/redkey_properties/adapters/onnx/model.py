"""An ONNX graph as `forward` and `step`, with its inputs recognised by their usual names."""

import re
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from redkey_properties.adapters.onnx.graph import Graph
from redkey_spec.errors import UsageError, suggest

Array = NDArray[Any]
State = tuple[int, dict[str, Array]]  # how many tokens are cached, and each past input's value

_ROWS = {
    *("input_ids", "attention_mask", "token_type_ids", "position_ids"),
    *("decoder_input_ids", "decoder_attention_mask", "encoder_attention_mask"),
}
_KNOWN = sorted({*_ROWS, "encoder_hidden_states", "use_cache_branch"})
_PAST = re.compile(r"past(?:_key_values)?([._].+)")
_OUTPUTS = ("logits", "last_hidden_state", "token_embeddings")
_ANSWERS = ("logits", "sentence_embedding", "embeddings", "scores")
_SPANS = ("start_logits", "end_logits")  # each [B,T]
POOLER = "pooler_output"


class OnnxModel:
    """One graph, or a decoder's graph together with the encoder's that lies beside it."""

    def __init__(self, path: Path, head_size: int | None) -> None:
        """`head_size` is for a cache whose shape leaves it open."""
        self.graph = graph = Graph(path)
        self.presents = _presents(graph)  # for each past input, the output that continues it
        self._empty = {name: _empty_shape(graph, name, head_size) for name in self.presents}
        _require_inputs(graph, self.presents)
        self.has_spans = graph.outputs.keys() >= {*_SPANS}
        self.answer = "" if self.has_spans else _answer(graph)
        self.output = "" if self.has_spans else _output(graph, needed=not self.answer)
        self.encoder = _encoder_beside(path) if "encoder_hidden_states" in graph.inputs else None
        self.roles = _roles(graph)
        self.has_source = self.encoder is not None or "source" in self.roles

    def forward(self, **arguments: Any) -> Array:
        ids = arguments.pop("target" if self.has_source else "ids")
        if self.has_spans:
            return np.stack(self._run([*_SPANS], ids, **arguments), axis=-1)
        return self._run([self.output], ids, **arguments)[0]

    def pooled(self, ids: Array, **arguments: Any) -> Array:
        return self._run([self.answer], ids, **arguments)[0]

    def pooler(self, ids: Array, **arguments: Any) -> Array:
        """Its one vector for a row, at each token."""
        return self._run([POOLER], ids, **arguments)[0][:, None].repeat(ids.shape[1], axis=1)

    def step(self, ids: Array, state: State | None, **arguments: Any) -> tuple[Array, State]:
        wanted = [self.output, *self.presents.values()]
        outputs, *presents = self._run(wanted, ids, state, **arguments)
        cached, past = state or (0, {})
        # The source's keys and values are computed once; later steps return placeholders.
        constant = {name: value for name, value in past.items() if ".encoder." in name}
        past = dict(zip(self.presents, presents, strict=True)) | constant
        return outputs, (cached + ids.shape[1], past)

    def encode(self, source: Array, source_keep: Array | None = None) -> Array:
        assert self.encoder
        keep = np.ones_like(source) if source_keep is None else source_keep
        offers = {"input_ids": source, "attention_mask": keep}
        return self.encoder.run([_output(self.encoder)], offers)[0]

    def _run(
        self, outputs: list[str], ids: Array, state: State | None = None, **given: Any
    ) -> list[Array]:
        rows, length = ids.shape
        cached, past = state or (0, self._empty_cache(rows))
        given = {name: value for name, value in given.items() if value is not None}
        keep = given.get("keep", np.ones((rows, cached + length), bool))  # [B,cached+T]
        defaults = {
            "ids": ids,
            "keep": keep,
            "positions": np.maximum(keep.cumsum(axis=1) - 1, 0)[:, -length:],
            "segments": np.zeros_like(ids),
        }
        if self.has_source:
            defaults["source_keep"] = np.ones_like(given["source"])
        arguments = defaults | given
        offers = {name: arguments[role] for role, name in self.roles.items()}
        if self.encoder:
            offers["encoder_hidden_states"] = self.encode(given["source"], arguments["source_keep"])
        return self.graph.run(outputs, offers | past | {"use_cache_branch": [cached > 0]})

    def _empty_cache(self, rows: int) -> dict[str, Array]:
        return {
            name: np.zeros([rows if size is None else size for size in shape], np.float32)
            for name, shape in self._empty.items()
        }


def _presents(graph: Graph) -> dict[str, str]:
    presents = {}
    for name in graph.inputs:
        if not (match := _PAST.fullmatch(name)):
            continue
        usual = [stem + match[1] for stem in ("present", "present_key_values")]
        if not (found := graph.outputs.keys() & usual):
            raise UsageError(
                f"{graph.path} takes {name}, but has no output {usual[0]}, so it can't start a "
                "text. Give the graph that can, such as decoder_model_merged.onnx."
            )
        presents[name] = min(found)
    return presents


def _empty_shape(graph: Graph, name: str, head_size: int | None) -> list[int | None]:
    """The shape of a cache of no tokens, such as [B,heads,0,width], with None for the batch."""
    shape = list(graph.inputs[name].shape)
    advice = "Export it with only two dynamic axes, the batch and the cached length."
    if [size is None for size in shape] == [True, False, True, True]:  # as onnxruntime-genai has it
        shape[-1] = head_size
        advice = "Put its genai_config.json or config.json beside it, to tell the size of a head."
    if shape.count(None) != 2 or 0 in shape:
        raise UsageError(f"{name} in {graph.path} has shape {_shown(tuple(shape))}. {advice}")
    buffers = (fused.window for fused in graph.fused if fused.evicts and name in fused.pasts)
    shape[shape.index(None, shape.index(None) + 1)] = next(buffers, 0)
    return shape


def _require_inputs(graph: Graph, presents: dict[str, str]) -> None:
    for name, (_, shape) in graph.inputs.items():
        if name not in _KNOWN and name not in presents:
            raise UsageError(
                f"{graph.path} has an input {name!r:.60}, which redkey can't give. "
                f"{suggest(name, _KNOWN)} Rename it, or run the graph in a function of your own."
            )
        if name in _ROWS and shape not in ((None, None), ()):  # () if the rank is not stated
            raise UsageError(
                f"{name} in {graph.path} has shape {_shown(shape)}, but the claims need many "
                "sizes of [batch, length]. Export it with those two axes dynamic."
            )


def _roles(graph: Graph) -> dict[str, str]:
    """For each of redkey's arguments that the graph takes, the input that stands for it."""
    names = graph.inputs.keys()
    ids = "decoder_input_ids" if "decoder_input_ids" in names else "input_ids"
    roles = {"ids": ids, "keep": "decoder_attention_mask"}
    if names >= {"input_ids", "decoder_input_ids"}:  # here position_ids could be either side's
        roles |= {"source": "input_ids", "source_keep": "attention_mask"}
    else:
        roles |= {"positions": "position_ids", "segments": "token_type_ids"}
        if roles["keep"] not in names:
            roles["keep"] = "attention_mask"
        if "encoder_hidden_states" in names:
            roles["source_keep"] = "encoder_attention_mask"
    if ids not in names:
        raise UsageError(f"{graph.path} has no input input_ids. Export it with one.")
    for name in names & _ROWS - {*roles.values()}:
        raise UsageError(
            f"Among the other inputs of {graph.path}, {name} has no clear meaning. "
            "Run the graph in a function of your own."
        )
    return {role: name for role, name in roles.items() if name in names}


def _answer(graph: Graph) -> str:
    """The output that is [B,D] or [B]. A pooler's is one only where there is nothing else."""
    fitting = [name for name, slot in graph.outputs.items() if len(slot.shape) in (1, 2)]
    if len(fitting) < len(graph.outputs):
        return next((name for name in _ANSWERS if name in fitting), "")
    return next((name for name in _ANSWERS if name in fitting), fitting[0])


def _output(graph: Graph, needed: bool = True) -> str:
    """The output that is [B,T,D]."""
    fitting = [name for name, slot in graph.outputs.items() if len(slot.shape) in (0, 3)]
    if chosen := [name for name in _OUTPUTS if name in fitting] or fitting:
        return chosen[0]
    if not needed:
        return ""
    shapes = ", ".join(f"{name} {_shown(slot.shape)}" for name, slot in graph.outputs.items())
    raise UsageError(
        f"{graph.path} has no output for each token or each row, only {shapes:.200}. "
        "Export it with its logits or hidden states, [batch, length, width]."
    )


def _encoder_beside(path: Path) -> Graph:
    place = path.with_name(re.sub(r".*decoder(_model)?(_merged)?", r"encoder\1", path.name))
    if place == path or not place.is_file():
        raise UsageError(
            f"{path} takes encoder_hidden_states, but no encoder lies beside it. "
            "Name the two graphs decoder_model.onnx and encoder_model.onnx."
        )
    encoder = Graph(place)
    _require_inputs(encoder, {})
    for name in encoder.inputs.keys() - {"input_ids", "attention_mask"}:
        raise UsageError(f"{place} takes {name}. Export it with input_ids and attention_mask only.")
    return encoder


def _shown(shape: tuple[int | None, ...]) -> str:
    return f"[{', '.join('any' if size is None else str(size) for size in shape)}]"
