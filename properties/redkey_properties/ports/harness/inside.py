"""A port beside its oracle, module by module."""

from functools import cached_property, partial

from redkey_properties.inside.looking import Inside
from redkey_properties.models.harness.calls import ModelCalls
from redkey_properties.ports.checkpoints.checkpoint import DesignedCheckpoint
from redkey_properties.ports.harness.caller import PortCaller, PortCase
from redkey_properties.ports.harness.loading import ordinary_model
from redkey_spec.precision import PRECISIONS


def inside_of(port: PortCaller, model: ModelCalls, checkpoint: DesignedCheckpoint) -> Inside:
    """A pooled head has no output for each token, by which to tell a real departure."""
    logits = port.compare(PortCase(checkpoint)).expected.logits
    oracle = partial(checkpoint.oracle.on_a_row, logits=logits)
    is_pooled = logits and checkpoint.outline.pooled
    return Inside(model, None if is_pooled else oracle, PRECISIONS[port.precision])


class InsidePort(PortCaller):
    """On the ordinary checkpoint."""

    @cached_property
    def inside(self) -> Inside:
        model = ModelCalls(self.trial.for_subject(ordinary_model(self.trial)))
        return inside_of(self, model, self.ordinary)

    def in_half_precision(self) -> list[PortCase]:
        is_coarse = PRECISIONS[self.precision].coarse
        return [PortCase(self.ordinary)] if is_coarse and self.inside.decides else []
