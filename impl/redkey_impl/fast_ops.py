"""The same equations, tuned for inference."""

from redkey_impl.ops import Ops


class FastOps(Ops):
    """Works in place on what the models no longer need. To alter an equation, subclass `Ops`."""
