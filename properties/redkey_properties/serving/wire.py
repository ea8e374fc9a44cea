"""The JSON of completions and chat completions, as servers really write it."""

import json
import shlex
from math import isnan, nan
from typing import Annotated, Any

import msgspec

from redkey_properties.subjects.server import KEY, Server
from redkey_properties.tokenizing.caller import messages
from redkey_spec.replies import Reply, Request, Token, Usage

_BANNED = -1000  # a log-probability below this stands for minus infinity, which JSON lacks
_Count = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]


class _Entry(msgspec.Struct):
    token: str
    logprob: float | None
    bytes: list[int] | None = None
    top_logprobs: "list[_Entry] | None" = None


class _Logprobs(msgspec.Struct):
    content: list[_Entry] | None = None
    # The older form, of completions.
    tokens: list[str] | None = None
    token_logprobs: list[float | None] | None = None
    top_logprobs: list[dict[str, float | None] | None] | None = None


class _Message(msgspec.Struct):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None


class _Choice(msgspec.Struct):
    text: str | None = None
    message: _Message | None = None
    delta: _Message | None = None
    finish_reason: str | None = None
    logprobs: _Logprobs | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: _Count
    completion_tokens: _Count
    total_tokens: _Count


class _Completion(msgspec.Struct):
    choices: list[_Choice] = []  # a stream's last event may have only `usage`
    usage: _Usage | None = None


class Malformed(ValueError):
    pass


class Failed(Exception):
    """The server reports an error, in a response or a stream that began well."""


def path_of(request: Request) -> str:
    return "/chat/completions" if request.is_chat else "/completions"


def body_of(request: Request, model: str) -> dict[str, Any]:
    """With no more than is needed, since some servers refuse a field that they don't know."""
    if isinstance(request.prompt, str):
        body: dict[str, Any] = {"prompt": request.prompt, "logprobs": request.top}
    else:
        body = {"messages": messages(request.prompt)}
        body |= {"logprobs": bool(request.top), "top_logprobs": request.top}
    body |= {"model": model, "stop": list(request.stop), "stream": request.stream}
    always = {"max_tokens": request.max_tokens, "temperature": request.temperature}
    return always | {key: value for key, value in body.items() if value}


def as_curl(request: Request, server: Server, has_key: bool) -> str:
    body = json.dumps(body_of(request, server.model))
    words = ["curl", server.url + path_of(request), "-H", "Content-Type: application/json"]
    key = f' -H "Authorization: Bearer ${KEY}"' * has_key
    return f"{shlex.join(words)}{key} -d {shlex.quote(body)}"


def complaint_in(text: str) -> str:
    """A server's own words for an error, on one line."""
    try:
        found = json.loads(text)
        for key in ("error", "detail", "message"):
            found = found.get(key, found) if isinstance(found, dict) else found
    except (ValueError, RecursionError):
        found = text
    words = "".join(sign if sign.isprintable() else " " for sign in str(found))
    return " ".join(words.split())[:300].rstrip(".")


def reply_in(text: str) -> Reply:
    """Of a whole response, or of a stream of events."""
    events = [line[5:].strip() for line in text.split("\n") if line.startswith("data:")]
    parts = [_completion(each) for each in events or [text] if each not in ("[DONE]", "")]
    choices = [choice for part in parts for choice in part.choices]
    said = [choice.message or choice.delta or _Message(choice.text) for choice in choices]
    if not any(c.message or c.delta or c.text is not None for c in choices):
        raise Malformed("no choice has a `text` or a `message`")
    if any(len(part.choices) > 1 for part in parts):
        raise Malformed("it has several choices, and one was asked for")
    usages = [Usage(*msgspec.structs.astuple(part.usage)) for part in parts if part.usage]
    return Reply(
        text="".join(message.content or "" for message in said),
        finish=next((c.finish_reason for c in reversed(choices) if c.finish_reason), None),
        usage=usages[-1] if usages and usages[-1].total else None,  # zeros stand for none
        tokens=tuple(token for c in choices if c.logprobs for token in _tokens(c.logprobs)),
        is_streamed=bool(events),
        has_reasoning=any(message.reasoning or message.reasoning_content for message in said),
        is_chat=any(choice.message or choice.delta for choice in choices),
    )


def _completion(text: str) -> _Completion:
    try:
        found = json.loads(text)  # which takes -Infinity, as Python's servers write it
    except (ValueError, RecursionError):
        raise Malformed(f"it is not JSON, and begins {text[:60]!r}") from None
    if isinstance(found, dict) and found.get("error"):
        raise Failed(complaint_in(text))
    try:
        return msgspec.convert(found, _Completion)
    except (msgspec.ValidationError, RecursionError) as error:
        raise Malformed(str(error)) from None


def _tokens(logprobs: _Logprobs) -> list[Token]:
    if logprobs.content is not None:
        return [_token(entry, entry.top_logprobs or []) for entry in logprobs.content]
    texts, values = logprobs.tokens or [], logprobs.token_logprobs or []
    tops = logprobs.top_logprobs or [None] * len(texts)
    if not len(texts) == len(values) == len(tops):
        raise Malformed("the lists in `logprobs` are not of one length")
    return [
        _token(_Entry(text, value), [_Entry(*item) for item in (top or {}).items()])
        for text, value, top in zip(texts, values, tops, strict=True)
    ]


def _token(written: _Entry, listed: list[_Entry]) -> Token:
    """Its list has the likeliest first. Of two tokens with one text, it keeps the likelier."""
    if any(entry.logprob is not None and isnan(entry.logprob) for entry in listed):
        raise Malformed("a listed token has a log-probability of NaN")
    top: dict[str, float] = {}
    listed = [entry for entry in listed if entry.logprob is not None]  # null is minus infinity
    for logprob, text in sorted(((_logprob(e), _text(e)) for e in listed), reverse=True):
        if text and logprob > _BANNED:
            top.setdefault(text, logprob)
    return Token(_text(written), _logprob(written), top)


def _logprob(entry: _Entry) -> float:
    return nan if entry.logprob is None else entry.logprob


def _text(entry: _Entry) -> str:
    """llama.cpp cuts a token's text where its bytes stop being whole characters."""
    is_cut = entry.bytes is not None and len(entry.bytes) > len(
        entry.token.encode(errors="replace")
    )
    is_part = is_cut or "\ufffd" in entry.token or entry.token.startswith("bytes:")
    return "" if is_part else entry.token
