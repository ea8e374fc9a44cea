"""All that `redkey check` tries when it is given no target."""

from redkey_properties.reference.attention import reference_attention
from redkey_properties.reference.batches import reference_batches
from redkey_properties.reference.features import reference_features
from redkey_properties.reference.figures import reference_figures
from redkey_properties.reference.learners import reference_learners
from redkey_properties.reference.models import reference_models
from redkey_properties.reference.objectives import reference_objectives
from redkey_properties.reference.samplers import reference_sampler
from redkey_spec.subjects.base import Subject


def reference_subjects() -> list[Subject]:
    return [
        reference_figures(),
        *reference_models(),
        *reference_objectives(),
        *reference_learners(),
        *reference_features(),
        *reference_batches(),
        *reference_attention(),
        reference_sampler(),
    ]
