"""Reaching a server over HTTP, as a good guest."""

import json
import os
import secrets
import time
from collections.abc import Iterable
from typing import Any
from urllib.parse import urlsplit

import msgspec

from redkey_properties.frameworks import import_optional
from redkey_properties.subjects.server import KEY, NoResponse, Response, Server
from redkey_spec.errors import UsageError, suggest
from redkey_spec.results import few

_LARGEST = 16 * 2**20  # bytes, of a response. Ours take a hundredth of that.
_RETRIES, _LONGEST_WAIT = 4, 60  # of a busy server, and in seconds
_CONNECTIONS = 8
_SHORTEST_SECRET = 8  # a shorter key, such as "EMPTY", may be a word of a reply


class _Context(msgspec.Struct):
    n_ctx: int | None = None


class _Listed(msgspec.Struct):
    id: str
    max_model_len: int | None = None  # vLLM's and SGLang's
    meta: _Context | None = None  # llama.cpp's


class _Models(msgspec.Struct):
    data: list[_Listed]


def from_server(
    url: str, model: str | None = None, *, timeout: float = 120, **keywords: Any
) -> Server:
    """An OpenAI-compatible server, by its base URL. `model` is needed if it has several.

    A key is read from the environment variable REDKEY_API_KEY. `timeout` is in seconds.
    """
    require_no_secret([url])
    if not (isinstance(url, str) and is_url(url)):
        raise UsageError("A server is named by its base URL, such as http://127.0.0.1:8080/v1.")
    client = _Client(url := url.rstrip("/"), timeout)
    listed = _listed(client)
    if model is None and len(listed) > 1:
        raise UsageError(f"{url} has several models. Declare `model=` as one of: {few(listed)}.")
    if model is not None and listed and model not in listed:
        raise UsageError(f"{url} has no model {model!r}. {suggest(str(model), listed)}")
    model = model or next(iter(listed), "")
    own = listed.get(model, _Listed(model))
    limit = own.max_model_len or (own.meta and own.meta.n_ctx) or None
    facts: dict[str, Any] = {"name": url, "max_length": limit, "nonce": secrets.randbits(48)}
    return Server(client.send, url=url, model=model, **facts | keywords)


def is_url(target: str) -> bool:
    return target.lower().startswith(("http://", "https://"))


def require_no_secret(targets: Iterable[object]) -> None:
    """Before any target is written in a report or an error. So this one does not repeat it."""
    urls = (target for target in targets if isinstance(target, str) and is_url(target))
    if any(sign in url for url in urls for sign in "@?#"):
        raise UsageError(f"A server's URL can't hold a password or a query. Put a key in {KEY}.")


def _listed(client: "_Client") -> dict[str, _Listed]:
    """Its models by name. A server need not list them."""
    try:
        response = client.send("/models")
    except NoResponse as error:
        raise UsageError(f"The server at {client.url} {error}.") from None
    if response.status in (429, 503):
        raise UsageError(f"{client.url} stays busy, or is still loading ({response.status}).")
    try:
        return {each.id: each for each in msgspec.json.decode(response.text, type=_Models).data}
    except (msgspec.MsgspecError, RecursionError):
        return {}


class _Client:
    def __init__(self, url: str, timeout: float) -> None:
        self.url, self._timeout, self._key = url, timeout, os.environ.get(KEY, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise UsageError(f"{KEY} holds a line break, or a character that is not ASCII.")
        self._library = urllib3 = import_optional("urllib3", "server")
        retries = urllib3.Retry(
            connect=0,
            read=False,
            other=0,
            redirect=3,
            status=_RETRIES,
            status_forcelist=(429, 503),
            allowed_methods=None,
            backoff_factor=0.5,
            retry_after_max=_LONGEST_WAIT,
            raise_on_status=False,
        )
        # A server may close a connection just as it is used again, and a POST is never repeated.
        headers = {"Content-Type": "application/json", "Connection": "close"}
        headers |= {"Authorization": f"Bearer {self._key}"} if self._key else {}
        # A pool reaches one host and port, whatever a redirect or a proxy setting says.
        try:
            self._pool = urllib3.connection_from_url(
                url, timeout=timeout, retries=retries, headers=headers, maxsize=_CONNECTIONS
            )
        except ValueError:
            raise UsageError(f"{url} has no valid host and port.") from None

    def send(self, path: str, body: dict[str, Any] | None = None) -> Response:
        errors = self._library.exceptions
        try:
            response = self._exchange(urlsplit(self.url).path + path, body)
        except errors.HostChangedError:
            raise UsageError(
                f"{self.url} redirects to another host, which is not followed."
            ) from None
        except (errors.ReadTimeoutError, TimeoutError):
            raise NoResponse(f"gave no whole reply in {self._timeout:g} s") from None
        except (errors.HTTPError, OSError, ValueError) as error:
            reason = getattr(error, "reason", None) or error
            why = self._redacted(str(reason.__cause__ or reason))[:200]
            raise NoResponse(f"can't be reached: {why}") from None
        if response.status in (401, 403):
            advice = f"refuses the key in {KEY}" if self._key else f"needs a key. Put it in {KEY}"
            raise UsageError(f"{self.url} {advice} ({response.status}).")
        is_harmless = response.status == 200 and len(self._key) < _SHORTEST_SECRET
        return response if is_harmless else response._replace(text=self._redacted(response.text))

    def _exchange(self, path: str, body: dict[str, Any] | None) -> Response:
        method, data = ("GET", None) if body is None else ("POST", json.dumps(body).encode())
        with self._pool.urlopen(method, path, data, preload_content=False) as response:
            deadline, received = time.monotonic() + self._timeout, bytearray()
            while chunk := response.read1(2**16):
                received += chunk
                if len(received) > _LARGEST:
                    raise NoResponse(f"sent more than {_LARGEST // 2**20} MB, and was cut off")
                if time.monotonic() > deadline:
                    raise TimeoutError
            return Response(response.status, received.decode(errors="replace"))

    def _redacted(self, text: str) -> str:
        """A server may repeat the headers that it got."""
        escaped = json.dumps(self._key)[1:-1]
        for form in filter(None, (self._key, escaped, escaped.replace("/", r"\/"))):
            text = text.replace(form, f"${KEY}")
        return text
