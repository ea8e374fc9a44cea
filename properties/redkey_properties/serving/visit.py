"""One run's requests to a server: how many there may be, and what it turns out to offer."""

import os
import threading
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from redkey_properties.engine.findings import Stop, errored, inconclusive
from redkey_properties.engine.judges import require
from redkey_properties.engine.options import PROFILES
from redkey_properties.engine.trial import Trial
from redkey_properties.serving import wire
from redkey_properties.subjects.server import KEY, NoResponse, Server
from redkey_spec.claims import server
from redkey_spec.errors import UsageError
from redkey_spec.evidence import Text
from redkey_spec.replies import Reply, Request
from redkey_spec.texts import QUESTIONS

_TOPS = 20, 5, 2  # the most that usual servers list
_BUSY = 429, 503
_UNKNOWN = 404, 405, 501  # to a path


class Allowance(NamedTuple):
    requests: int
    tokens: int  # read and written


_ALLOWANCES = Allowance(400, 60_000), Allowance(1000, 250_000), Allowance(10_000, 5_000_000)


def allowance(profile: str) -> Allowance:
    return _ALLOWANCES[PROFILES.index(profile)]


class Refused(Stop):
    """With a status that blames the request. It is an error, unless a property expects it."""

    status = 400
    words = ""


class Endpoint(NamedTuple):
    """Completions or chat completions."""

    top: int  # how many tokens it lists; 0 if it gives no log-probabilities that can be used
    read: int  # tokens of the probe's question; 0 if it gives no `usage`
    tokens_a_word: float

    @property
    def counts(self) -> bool:
        return self.read > 0


class Visit:
    """Take it with `trial.cached`."""

    def __init__(self, trial: Trial[Server]) -> None:
        self._server, self._allowance = trial.subject, allowance(trial.options.profile)
        self._spent, self._lock = Allowance(0, 0), threading.Lock()
        self._is_lost = False

    def ask(self, request: Request) -> Reply:
        self._spend(request)
        try:
            path, body = wire.path_of(request), wire.body_of(request, self._server.model)
            status, text = self._server.send(path, body)
        except NoResponse as error:
            self._is_lost = True
            raise Stop(errored(f"The server {error}.", self.curl(request))) from None
        if status in _BUSY:
            raise Stop(inconclusive(f"The server stayed busy ({status})."))
        if status != 200:
            words = wire.complaint_in(text)
            answered = errored(f"The server answered {status}: {words}.", self.curl(request))
            # A checkpoint without a template can't chat, and servers say so with any status.
            if status < 500 or status in _UNKNOWN or (request.is_chat and "template" in words):
                refusal = Refused(answered)
                refusal.status, refusal.words = status, words
                raise refusal
            raise Stop(answered)
        return self._read(request, text)

    def curl(self, request: Request) -> Text:
        return Text(wire.as_curl(request, self._server, bool(os.environ.get(KEY))))

    @cached_property
    def endpoints(self) -> dict[bool, Endpoint]:
        """By whether it is for chats. One that is not there is left out."""
        found, refusals = {}, []
        for is_chat in (False, True):
            try:
                found[is_chat] = self._probed(is_chat)
            except Refused as refusal:
                refusals.append(refusal)
        if not found:
            first, url = refusals[0], self._server.url
            advice = "Its base URL usually ends in /v1. " * (not url.endswith("/v1"))
            raise UsageError(
                f"{url} takes neither completions nor chats ({first.status}: {first.words}). "
                f"{advice}Declare `model=` if it needs a name."
            )
        return found

    def _probed(self, is_chat: bool) -> Endpoint:
        """A server may take a parameter and ignore it, so only its reply counts."""
        question = QUESTIONS[0]
        plain = Request(("", question) if is_chat else question, 2)
        usage, listed = self.ask(plain).usage, 0
        for top in _TOPS:
            with suppress(Refused):
                tokens = self.ask(replace(plain, top=top)).tokens
                # After a temperature of 0 only one token is left, which tells nothing.
                listed = top * any(len(token.top) > 1 for token in tokens)
                break
        rate = usage.prompt / len(question.split()) if usage and not is_chat else 2
        return Endpoint(listed, usage.prompt if usage else 0, max(rate, 1))

    def _read(self, request: Request, text: str) -> Reply:
        try:
            try:
                reply = wire.reply_in(text)
            except wire.Malformed as error:
                require(server.output(str(error)))
                raise Stop(inconclusive("The reply can't be read.")) from None
            require(server.finite(reply))
        except wire.Failed as error:
            raise Stop(errored(f"The server reports: {error}.", self.curl(request))) from None
        except Stop as stop:
            raise Stop(stop.finding.plus(self.curl(request))) from None
        return reply

    def _spend(self, request: Request) -> None:
        """Before it is sent, so the prompt's tokens are estimated, at three bytes each."""
        tokens = len("".join(request.prompt).encode()) // 3 + request.max_tokens
        with self._lock:
            spent = Allowance(self._spent.requests + 1, self._spent.tokens + tokens)
            if self._is_lost:
                raise Stop(inconclusive("It was not asked again, after a request without a reply."))
            if spent.requests > self._allowance.requests or spent.tokens > self._allowance.tokens:
                raise Stop(inconclusive("This profile's requests or tokens are used up."))
            self._spent = spent
