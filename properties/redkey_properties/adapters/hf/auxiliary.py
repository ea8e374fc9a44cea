"""What a transformers model adds to its cross-entropy: its routers' losses, and a z-loss."""

from typing import Any

# How the names of an output's terms end, and what the weight of each is called.
_ROUTER_TERMS = {
    "aux_loss": ("router_aux_loss_coef", "aux_loss_coef"),
    "z_loss": ("router_z_loss_coef",),
}
_OF_LOGITS = ("z_loss_coefficient",)


def has_auxiliary_loss(model: Any) -> bool:
    return any(_weight(model, names) for names in (*_ROUTER_TERMS.values(), _OF_LOGITS))


def auxiliary_loss(model: Any, output: Any) -> Any:
    """From the terms that the output reports, and never from its loss, which may be wrong."""
    total = _weight(model, _OF_LOGITS) * output.logits.float().logsumexp(-1).square().mean()
    for ending, names in _ROUTER_TERMS.items():
        terms = (term for name, term in output.items() if name.endswith(ending))
        total = total + _weight(model, names) * sum(terms)
    return total


def _weight(model: Any, names: tuple[str, ...]) -> float:
    owners = model, model.config.get_text_config(decoder=True)
    return next((getattr(o, name) for o in owners for name in names if hasattr(o, name)), 0) or 0
