"""All that `redkey check` tries when it is given no target."""

from collections.abc import Callable
from functools import partial

from redkey_properties.reference.attention import reference_attention
from redkey_properties.reference.batches import reference_batches
from redkey_properties.reference.features import reference_features
from redkey_properties.reference.figures import reference_figures
from redkey_properties.reference.learners import reference_learners
from redkey_properties.reference.models import reference_model
from redkey_properties.reference.objectives import reference_objectives
from redkey_properties.reference.operations import reference_operations
from redkey_properties.reference.samplers import reference_sampler
from redkey_properties.reference.server import reference_in_a_server
from redkey_properties.reference.texts import reference_texts
from redkey_properties.subjects.base import Subject
from redkey_spec.configs.presets import FAMILIES

# The command runs these side by side.
BUILDERS: list[Callable[[], Subject | list[Subject]]] = [
    reference_figures,
    *(partial(reference_model, family) for family in FAMILIES),
    reference_features,
    reference_texts,
    reference_in_a_server,
    reference_learners,
    reference_objectives,
    reference_batches,
    reference_attention,
    reference_operations,
    reference_sampler,
]


def reference_subjects(builder: int | None = None) -> list[Subject]:
    """Those of one builder, or of all."""
    built = (build() for build in (BUILDERS if builder is None else [BUILDERS[builder]]))
    return [subject for item in built for subject in (item if isinstance(item, list) else [item])]
