"""What PEFT adds to a transformers model."""

import json
import sys
from pathlib import Path
from typing import Any

from safetensors import safe_open

from redkey_properties.adapters.hf.weights import ADAPTER, fetch, require_one_of
from redkey_properties.frameworks import import_optional
from redkey_spec.errors import UsageError

# For an adapter that brings a head of its own.
_HEADS = {
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
}
_HEAD_WEIGHTS = ("score.weight", "classifier.weight", "classifier.out_proj.weight")


class Adapter:
    """A folder, or a name on the hub, that holds only what is added to another checkpoint."""

    def __init__(self, place: str, config: Path) -> None:
        import_optional("peft", "peft")
        settings = json.loads(config.read_bytes())
        self.place, self.auto = place, _HEADS.get(settings.get("task_type"))
        self.base = settings.get("base_model_name_or_path")
        if not self.base or not isinstance(self.base, str):
            raise UsageError(f"{config} names no base_model_name_or_path. Add it.")
        require_one_of(place, [ADAPTER])
        with safe_open(fetch(place, ADAPTER), "numpy") as file:
            names = file.keys()
            self.shapes = {name: file.get_slice(name).get_shape() for name in names}

    def configure(self, config: Any) -> None:
        """The base knows nothing of the adapter's labels."""
        for name, shape in self.shapes.items():
            if name.endswith(_HEAD_WEIGHTS):
                config.num_labels = shape[0]

    def holds(self, weight: str) -> bool:
        return any(name.endswith(weight) for name in self.shapes)

    def added_to(self, model: Any) -> Any:
        table = model.get_input_embeddings()
        path = next(name for name, module in model.named_modules() if module is table)
        for name, shape in self.shapes.items():  # it was saved because tokens were added
            if name.replace(".base_layer", "").endswith(f"{path}.weight"):
                model.resize_token_embeddings(shape[0], mean_resizing=False)
        return import_optional("peft", "peft").PeftModel.from_pretrained(model, self.place).eval()


def adapter_at(place: str) -> Adapter | None:
    config = fetch(place, "adapter_config.json")
    if config and fetch(place, "config.json") and Path(place).is_dir():
        import_optional("peft", "peft")  # with which transformers adds it to the weights beside it
        if any(Path(place).glob("model*.safetensors")):
            return None
    return Adapter(place, config) if config else None


def virtual_tokens(model: Any) -> int:
    """How many prompt tuning, prefix tuning and their kin put before each row."""
    config = getattr(model, "active_peft_config", None)
    return int(config.num_virtual_tokens) if config and config.is_prompt_learning else 0


def base_parameters(model: Any) -> dict[str, Any]:
    """The weights that its configuration accounts for, by the names that they had before."""
    added: list[str] = []
    if "peft" in sys.modules:
        for path, module in model.named_modules():
            if hasattr(module, "adapter_layer_names"):
                names = *module.adapter_layer_names, *getattr(module, "other_param_names", ())
                added += [f"{path}.{name}." for name in names]
    # Offloading gives each side of a tied pair a placeholder of its own.
    tied = getattr(model, "all_tied_weights_keys", {})
    return {
        name.replace(".base_layer", "").replace(".original_module", ""): weight
        for name, weight in model.named_parameters()
        if not name.startswith(tuple(added))
        if not (name in tied and (weight.is_meta or model.get_parameter(tied[name]).is_meta))
    }
