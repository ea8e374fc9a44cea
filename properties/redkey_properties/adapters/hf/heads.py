"""The head of a task, such as a classifier's or a reward model's, as one output for each token."""

from dataclasses import dataclass, field
from typing import Any

from redkey_properties.adapters.hf.calls import Calls
from redkey_properties.frameworks import import_optional


@dataclass(frozen=True)
class TaskHead(Calls):
    """Of the whole model. All that the head returns stands side by side, [B,T,D]."""

    beside_logits: bool = False  # whether the model has a language head as well
    _by_token: dict[Any, bool] = field(default_factory=dict)  # by the name of an output

    def of_one_stack(
        self, ids: Any, keep: Any = None, positions: Any = None, segments: Any = None
    ) -> Any:
        inputs = self._inputs(keep=keep, positions=positions, segments=segments)
        inputs["input_ids"] = ids
        if self.model.config.get_text_config().pad_token_id is not None:
            return self._answers(inputs)
        # Then a decoder's head can't find the ends of rows, and takes only one, without padding.
        real = ids >= 0 if keep is None else keep
        rows = [
            self._answers({name: value[row, real[row]][None] for name, value in inputs.items()})[0]
            for row in range(len(ids))
        ]
        outputs = rows[0].new_zeros(*ids.shape, rows[0].shape[1])
        outputs[real] = _torch().cat(rows)
        return outputs

    def of_two_stacks(self, source: Any, target: Any, source_keep: Any = None) -> Any:
        """Such a head reads the source alone, and wants the end token last. Its mean is taken."""
        means = []
        for row, real in enumerate(source >= 0 if source_keep is None else source_keep):
            ids = source[row, real]
            if (eos_id := self.tokens["eos_token_id"]) is not None:
                ids[-1] = eos_id
            means.append(self._answers({"input_ids": ids[None]}).mean(dim=1))
        return _torch().stack(means).expand(-1, target.shape[1], -1)

    def _answers(self, inputs: dict[str, Any]) -> Any:
        rows, length = inputs["input_ids"].shape
        if not self._by_token:  # an output for each token is one that grows with the row
            last = inputs["input_ids"][:1, -1:]
            two, three = (self._outputs({"input_ids": last.repeat(1, n)}) for n in (2, 3))
            self._by_token.update({name: two[name].shape != three[name].shape for name in two})
        parts = [
            part.reshape(rows, length if self._by_token[name] else 1, -1).expand(-1, length, -1)
            for name, part in self._outputs(inputs).items()
        ]
        return _torch().cat(parts, dim=2)

    def _outputs(self, inputs: dict[str, Any]) -> dict[Any, Any]:
        if type(self.model).__name__.endswith("ForMultipleChoice"):  # each row is a lone choice
            inputs = {name: value[:, None] for name, value in inputs.items()}
        output = self._uncached(**inputs)
        if _torch().is_tensor(output):
            return {0: output}
        return {
            name: part
            for name, part in (output.items() if hasattr(output, "items") else enumerate(output))
            if _torch().is_tensor(part) and part.is_floating_point() and part.ndim
            if "hidden_state" not in str(name) and not (name == "logits" and self.beside_logits)
        }


def has_second_head(model: Any) -> bool:
    """Beside its hidden states or its language head.

    A pooler whose bias is still zero was never trained: each load of its checkpoint draws another.
    """
    pooler: Any = getattr(model, "pooler", None)
    weights = pooler.named_parameters() if hasattr(pooler, "named_parameters") else ()
    biases = (weight for name, weight in weights if name.endswith("bias") and not weight.is_meta)
    return any(bias.any() for bias in biases) or "mc_logits" in Calls(model).fields


def _torch() -> Any:
    return import_optional("torch", "hf")
