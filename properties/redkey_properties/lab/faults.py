"""The faults of the catalogue that a model can be trained with."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from redkey_impl.arrays import Ids
from redkey_impl.ops import Ops
from redkey_impl.training.traced_ops import TracedOps
from redkey_properties.lab.tokenisers import EOS
from redkey_properties.selftest.catalogue.data.next_token import drop_eos, shift_again
from redkey_properties.selftest.catalogue.gradients import TracedMasked


class TrainingFault(NamedTuple):
    ops: Ops = TracedOps()
    spoil: Callable[[Ids, Ids], tuple[Ids, Ids]] = lambda inputs, labels: (inputs, labels)
    leaks: bool = False


FAULTS = {
    "none": TrainingFault(),
    "leak": TrainingFault(TracedMasked(lambda query, key: key <= query + 1), leaks=True),
    "double shift": TrainingFault(spoil=shift_again),
    "dropped EOS": TrainingFault(spoil=partial(drop_eos, eos_id=EOS)),
}
