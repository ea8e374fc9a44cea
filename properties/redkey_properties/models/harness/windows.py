"""What the claims about a sliding window or chunks share, for decoders and encoders."""

from collections.abc import Iterator

from redkey_properties.engine.diagnose import because
from redkey_properties.engine.findings import Finding, inconclusive
from redkey_properties.engine.registry import declared
from redkey_properties.models.harness import mask_causes
from redkey_properties.models.harness.caller import ModelCaller
from redkey_properties.models.harness.case import ModelCase
from redkey_properties.models.harness.examples import every_token
from redkey_properties.models.harness.grids import with_grid
from redkey_properties.subjects.models import EncoderDecoder, Model
from redkey_spec import visibility
from redkey_spec.inputs import Ids


def has_a_reach(subject: Model) -> str:
    """For `needs`."""
    if not subject.chunk:
        return declared("window", "layers")(subject)
    # Chunks bound the reach at any depth, but only an encoder-decoder's encoder may have them.
    return declared("layers")(subject) if isinstance(subject, EncoderDecoder) else ""


def reach_of(model: ModelCaller) -> int:
    window, layers = model.subject.window, model.subject.layers
    return visibility.reach(window, layers) if window and layers else model.subject.max_length


def beyond_the_reach(model: ModelCaller) -> int:
    """The shortest row in which some output must not read some token."""
    subject = model.subject
    return min(model.first_free + reach_of(model) + 1, subject.chunk or subject.max_length + 1) + 1


def past_the_reach(model: ModelCaller) -> list[ModelCase]:
    """If that is further than its other rows go."""
    length = model.budget.crossing(beyond_the_reach(model)) or 0
    return [model.small_case(length)] if beyond_the_reach(model) > model.budget.longest else []


def cuts_beyond(model: ModelCaller, case: ModelCase) -> Iterator[Ids]:
    return model.cuts(case, model.first_free + reach_of(model) + 1)


def of_the_reach(model: ModelCaller, case: ModelCase, failure: Finding) -> Finding:
    subject = model.subject
    if subject.chunk:
        return failure.plus(
            note=f"With chunk={subject.chunk}, no layer reads across a block's edge."
        )
    declares = f"window={subject.window} and layers={subject.layers}"
    return failure.plus(note=f"With {declares}, the reach is {reach_of(model)}.")


def at_the_reach(model: ModelCaller) -> list[ModelCase]:
    """Within a window, other layers make up for a lost key. It shows in how far they reach."""
    window, layers, reach = model.subject.window or 1, model.subject.layers or 0, reach_of(model)
    # Where the shortfall is a whole window's, a layer without attention would explain it too.
    telling = window > 1 and layers % (window - 1) and not (model.subject.chunk or model.has_source)
    return [model.small_case(reach + 1)] if telling and reach < model.budget.longest else []


def one_short(model: ModelCaller, case: ModelCase, failure: Finding) -> Finding:
    return of_the_reach(model, case, because(failure, mask_causes.ONE_SHORT))


def reads_others(model: ModelCaller, held: Finding) -> Finding:
    """For `if_held`."""
    if model.subject.window == 1:
        return inconclusive("With a window of 1, no position reads another.")
    if model.budget.is_light:
        return held
    every = "Every token after the fixed start" if model.first_free else "Every token"
    length = every_token(model)[0].length
    said = f"{every} was changed at length {length}; in longer rows, some."
    return with_grid(model, held if model.trial.avoided else held.adding(said))
