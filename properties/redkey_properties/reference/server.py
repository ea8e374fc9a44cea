"""A small OpenAI-compatible server over the reference, with a prompt cache."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from typing import Any, NamedTuple

import numpy as np

from redkey_impl.arrays import Array
from redkey_impl.models import Cache, Gpt, tiny_model
from redkey_impl.ops import Ops
from redkey_impl.sampling import sample
from redkey_impl.tokenizer import END, START, BytePairs
from redkey_properties.reference.models import as_subject
from redkey_properties.reference.texts import byte_pairs, tokenizer_of
from redkey_properties.subjects.models import Model
from redkey_properties.subjects.server import Response, Server
from redkey_properties.subjects.text import Tokenizer
from redkey_spec.texts import shared_start

Body = dict[str, Any]

_CONTEXT, _SHARPNESS = 256, 0.8
_SLOTS = 4


class Step(NamedTuple):
    token: int
    logprobs: Array  # [V]


class Written(NamedTuple):
    text: str
    finish: str
    steps: list[Step]  # with the end token's


def writer(family: str = "llama", words_only: bool = True, **changes: Any) -> Gpt:
    """A tiny model with random weights. As a trained one does, it writes whole words, and ends."""
    tokens = byte_pairs().tokens
    sizes: Body = {
        "vocab_size": len(tokens),
        "max_length": _CONTEXT,
        "start_id": START,
        "eos_id": END,
    }
    model: Any = tiny_model(family, **sizes | changes)
    is_word = [not words_only or bool(re.fullmatch(rb" [a-z]+", token)) for token in tokens]
    scales = np.where(is_word, _SHARPNESS, 0).astype(np.float32)
    scales[END] = _SHARPNESS
    return Gpt(
        model.config,
        model.weights | {"lm.table": model.weights["lm.table"] * scales[:, None]},
        model.ops,
    )


@dataclass(frozen=True)
class Engine:
    model: Gpt = field(default_factory=writer)
    tokenizer: BytePairs = field(default_factory=lambda: replace(byte_pairs(), end=()))
    slots: list[tuple[list[int], Cache]] = field(default_factory=list)  # the latest prompts
    rng: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))

    def send(self, path: str, body: Body) -> Response:
        if path not in ("/completions", "/chat/completions"):
            return refusal(404, "There is no such path")
        ids = self.prompt_ids(body)
        if not 0 < len(ids) <= self.model.config.max_length - body["max_tokens"]:
            return refusal(400, "The prompt does not fit the context")
        written = self.write(ids, body)
        if not body.get("stream"):
            choice = self.choice(body, written)
            return Response(
                200, json.dumps({"choices": [choice], "usage": self.usage(ids, written)})
            )
        events = (
            json.dumps({"choices": [self.choice(body, part)]}) for part in self.chunks(written)
        )
        return Response(200, "".join(f"data: {event}\n\n" for event in (*events, "[DONE]")))

    def prompt_ids(self, body: Body) -> list[int]:
        if "messages" in body:
            return self.tokenizer.chat(body["messages"])
        return self.tokenizer.encode(body["prompt"])

    def write(self, ids: list[int], body: Body) -> Written:
        (logits, cache), steps, text = self.prefill(ids), list[Step](), ""
        while len(steps) < body["max_tokens"]:
            if steps:
                logits, cache = self.step([steps[-1].token], cache)
            token = self.choose(logits, [*ids, *(step.token for step in steps)], body)
            steps.append(Step(token, self.logprobs(logits, body)))
            if self.ends(token):
                return Written(text, "stop", steps)
            text = self.decode([step.token for step in steps])
            if (end := self.stop_at(text, body)) is not None:
                return Written(text[:end], "stop", steps)
        return Written(text, "length", steps)

    def prefill(self, ids: list[int]) -> tuple[Array, Cache]:
        reused = self.cached(ids)
        logits, cache = self.step(ids[reused.length :], reused)
        self.slots[:] = [(ids, cache), *self.slots[: _SLOTS - 1]]
        return logits, cache

    def cached(self, ids: list[int]) -> Cache:
        """The longest start that an earlier prompt shares. The last token is always computed."""
        shared = ((self.shared(ids[:-1], other), cache) for other, cache in list(self.slots))
        length, cache = max(shared, key=lambda each: each[0], default=(0, Cache()))
        entries = {n: (k[:, :, :length], v[:, :, :length]) for n, (k, v) in cache.entries.items()}
        return Cache(length, entries)

    def shared(self, ids: list[int], other: list[int]) -> int:
        return shared_start(ids, other)

    def step(self, ids: list[int], cache: Cache) -> tuple[Array, Cache]:
        logits, cache = self.model.step(np.array([ids]), cache)
        return logits[0, -1], cache

    def choose(self, logits: Array, before: list[int], body: Body) -> int:
        return int(sample(logits[None], self.rng, body["temperature"])[0])

    def logprobs(self, logits: Array, body: Body) -> Array:
        return np.asarray(logits - np.logaddexp.reduce(logits))

    def ends(self, token: int) -> bool:
        return token == END

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(ids)

    def stop_at(self, text: str, body: Body) -> int | None:
        return min((text.index(s) for s in body.get("stop", ()) if s in text), default=None)

    def usage(self, ids: list[int], written: Written) -> Body | None:
        prompt, completion = len(ids), len(written.steps)
        total = prompt + completion
        return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": total}

    def chunks(self, written: Written) -> list[Written]:
        """Word by word, and then the rest."""
        words = re.findall(r"\s*\S+|\s+", written.text)
        return [*(Written(word, "", []) for word in words), written._replace(text="")]

    def choice(self, body: Body, written: Written) -> Body:
        said: Body = {"text": written.text}
        if "messages" in body:
            said = {"delta" if body.get("stream") else "message": {"content": written.text}}
        top = body.get("top_logprobs" if "messages" in body else "logprobs")
        listed = {"content": [self.entry(step, top) for step in written.steps]} if top else None
        return said | {"finish_reason": written.finish or None, "logprobs": listed}

    def entry(self, step: Step, top: int) -> Body:
        def of(token: int) -> Body:
            return {"token": self.piece(token), "logprob": float(step.logprobs[token])}

        return of(step.token) | {"top_logprobs": [*map(of, np.argsort(-step.logprobs)[:top])]}

    def piece(self, token: int) -> str:
        return self.tokenizer.decode([token])

    def original(self) -> Model:
        """Its model on the plain operations, with its tokenizer."""
        companions: dict[Any, Any] = {Tokenizer: lambda: tokenizer_of(self.tokenizer)}
        return as_subject(replace(self.model, ops=Ops()), "its model", companions=companions)

    def subject(self, **keywords: Any) -> Server:
        return Server(self.send, max_length=self.model.config.max_length, **keywords)


def refusal(status: int, message: str) -> Response:
    return Response(status, json.dumps({"error": {"message": message}}))


def reference_in_a_server() -> Server:
    return (engine := Engine()).subject(name="server", against=engine.original())


@contextmanager
def reference_server(engine: Engine | None = None) -> Iterator[tuple[str, Model]]:
    """Serve a tiny reference model on loopback. It gives the URL, and that model as an original."""
    served = engine or Engine()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            model = {"id": "reference", "max_model_len": served.model.config.max_length}
            self.answer(Response(200, json.dumps({"data": [model]})))

        def do_POST(self) -> None:
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            self.answer(served.send(self.path.removeprefix("/v1"), body))

        def answer(self, response: Response) -> None:
            self.send_response(response.status)
            self.end_headers()
            self.wfile.write(response.text.encode())

        def log_message(self, *_: Any) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        Thread(target=http.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{http.server_port}/v1", served.original()
        finally:
            http.shutdown()
