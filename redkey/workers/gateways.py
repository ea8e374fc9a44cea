"""Workers on other hosts, reached through execnet as pytest-xdist reaches them."""

import faulthandler
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from typing import Any

import execnet

from redkey_properties.engine.tracebacks import headline
from redkey_spec.errors import UsageError

_GRACE = 5  # seconds: lets our own deadline pass first, which names the cause


def one_by_one(specifications: Iterable[str]) -> list[str]:
    """`8*ssh=HOST` is eight of `ssh=HOST`."""
    parts = ((whole, *whole.partition("*")) for whole in specifications)
    return [
        each
        for whole, count, star, rest in parts
        for each in ([rest] * int(count) if star and count.isdecimal() else [whole])
    ]


@dataclass
class Gateway:
    """A worker's handler that calls `function(*order)` on the host, and dies if the host does."""

    specification: str
    function: Callable[..., Any]
    environment: Mapping[str, str]
    timeout: float

    def __call__(self, order: tuple[Any, ...], channel: object) -> Any:
        self._host.send(order)
        return self._host.receive()

    @cached_property
    def _host(self) -> Any:
        try:
            specification = execnet.XSpec(self.specification)
            specification.env = {**self.environment, **specification.env}
            gateway = execnet.makegateway(specification)
            host = gateway.remote_exec(f"from {__name__} import serve; serve(channel)")
            host.send((self.function.__module__, self.function.__name__, self.timeout))
            host.receive()
        except Exception as error:  # each way to a host fails in its own way
            is_remote = isinstance(error, execnet.RemoteError)
            cause = str(error).strip().rpartition("\n")[2] if is_remote else headline(error)
            raise UsageError(
                f"No worker started at {self.specification} ({cause}). "
                "Check --tx; a host needs redkey[hf]."
            ) from None
        return host


def serve(channel: Any) -> None:
    """On the host."""
    module, name, timeout = channel.receive()
    function = getattr(import_module(module), name)
    channel.send("ready")
    for order in channel:
        # We can't kill this process, so if it hangs, even in native code, it must end itself.
        faulthandler.dump_traceback_later(timeout + _GRACE, exit=True)
        answer = function(*order)
        faulthandler.cancel_dump_traceback_later()
        channel.send(answer)
