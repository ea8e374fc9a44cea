"""What a transformers model adds to its cross-entropy: routers' losses, a z-loss, a penalty."""

from typing import Any

# How the names of an output's terms end, and what the weight of each is called.
_ROUTER_TERMS = {
    "aux_loss": ("router_aux_loss_coef", "aux_loss_coef"),
    "z_loss": ("router_z_loss_coef",),
}
_OF_LOGITS = ("z_loss_coefficient",)


def has_auxiliary_loss(model: Any, wrapper: Any) -> bool:
    weighted = any(_weight(model, names) for names in (*_ROUTER_TERMS.values(), _OF_LOGITS))
    return weighted or bool(_orthogonality_weight(wrapper))


def auxiliary_loss(model: Any, output: Any, wrapper: Any) -> Any:
    """From the terms that the output reports, and never from its loss, which may be wrong."""
    total = _weight(model, _OF_LOGITS) * output.logits.float().logsumexp(-1).square().mean()
    for ending, names in _ROUTER_TERMS.items():
        terms = (term for name, term in output.items() if name.endswith(ending))
        total = total + _weight(model, names) * sum(terms)
    if weight := _orthogonality_weight(wrapper):
        total = total + weight * _lack_of_orthogonality(model, wrapper.active_adapter)
    return total


def _orthogonality_weight(wrapper: Any) -> float:
    """AdaLoRA's."""
    return getattr(getattr(wrapper, "active_peft_config", None), "orth_reg_weight", 0)


def _lack_of_orthogonality(model: Any, adapter: str) -> Any:
    """How far the Gram matrix of an adapter's factor is from the identity, on average."""
    named = dict(model.named_parameters())
    factors = [weight for name, weight in named.items() if name.endswith(f"lora_A.{adapter}")]
    factors += [weight.T for name, weight in named.items() if name.endswith(f"lora_B.{adapter}")]
    grams = (factor @ factor.T for factor in factors)  # [rank,rank]
    return sum((gram - gram.new_ones(len(gram)).diag()).norm() for gram in grams) / len(factors)


def _weight(model: Any, names: tuple[str, ...]) -> float:
    owners = model, model.config.get_text_config(decoder=True)
    return next((getattr(o, name) for o in owners for name in names if hasattr(o, name)), 0) or 0
