"""State an experiment on its four axes, run it, and rank what can fairly be ranked."""

from redkey_properties.lab.experiment import Experiment
from redkey_properties.lab.running import run
from redkey_properties.lab.scores import rank

__all__ = ["Experiment", "rank", "run"]
