"""Servers over the reference, alone or beside their originals."""

import json
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from redkey_impl.arrays import Array
from redkey_impl.models import Cache
from redkey_impl.tokenizer import END, START
from redkey_properties.ports.causes import altered, rotary, wiring
from redkey_properties.ports.causes.altering import configured, overriding
from redkey_properties.reference.rounding import EMULATIONS
from redkey_properties.reference.server import Body, Engine, Written, refusal, writer
from redkey_properties.reference.texts import byte_pairs
from redkey_properties.selftest.catalogue import fault, faults, honest
from redkey_properties.subjects.server import Response, Server
from redkey_spec.claims import server

Step = Callable[..., Any]  # the plain one, which a change is given first

_BATCHING = 0.004  # seconds for which a request waits for others


def alone(engine: Engine | None = None, **changes: Step) -> Server:
    return overriding(engine or Engine(), **changes).subject()


def beside(
    model: Callable[[Any], Any] = lambda model: model,
    sound: Engine | None = None,
    declared: Body | None = None,
    **changes: Step,
) -> Server:
    """With a change of its model, or of its steps, beside the original."""
    sound = sound or Engine()
    engine = overriding(replace(sound, model=model(sound.model)), **changes)
    return engine.subject(against=sound.original(), **declared or {})


def in_format(precision: str, model: Any) -> Any:
    return replace(model, ops=EMULATIONS[precision]())


def asked(**changes: Any) -> Step:
    """For a step whose last argument is the body of the request."""
    return lambda plain, *given: plain(*given[:-1], given[-1] | changes)


TEXT_ALONE = asked(logprobs=0, top_logprobs=0)  # for `send`


def _penalised(plain: Step, logits: Array, before: list[int], body: Body) -> Any:
    lowered = logits.copy()
    lowered[before] -= 1.5
    return plain(lowered, before, body)


def _with_messages(change: Callable[[list[Body]], list[Body]]) -> Step:
    return lambda plain, body: plain(
        body | {"messages": change(body["messages"])} if "messages" in body else body
    )


def _long_chats_rolled(plain: Step, body: Body) -> Any:
    ids = plain(body)
    return [*ids[64:], *ids[:64]] if "messages" in body and len(ids) > 128 else ids


def _with_entries(change: Callable[[Body], Body]) -> Step:
    """Of the log-probabilities, at each token."""
    return lambda plain, *given: (made := plain(*given)) | change(made)


def _with_marked_spaces(entry: Body) -> Body:
    best, *others = entry["top_logprobs"]
    marked = (each | {"token": each["token"].replace(" ", "Ġ")} for each in others)
    return {"top_logprobs": [best, *marked]}


def _after_long_prompts(token: int) -> Step:
    """For `step`. From position 170, that token is far the best."""

    def step(plain: Step, ids: list[int], cache: Cache) -> Any:
        logits, cache = plain(ids, cache)
        return logits + 50 * (cache.length > 170) * (np.arange(len(logits)) == token), cache

    return step


def _in_one_shard(scores: Array) -> Array:
    """[V]. The other shard has every fourth token."""
    return np.where(np.arange(len(scores)) % 4 == 3, -np.inf, scores)


def _with_other_keys(cache: Cache) -> Cache:
    """Each slot has the keys of the one before it."""
    entries = {n: (np.roll(k, 1, axis=2), v) for n, (k, v) in cache.entries.items()}
    return cache._replace(entries=entries)


faults(
    server.output.id,
    server_without_choices=(
        "Its replies have a form of their own.",
        partial(alone, send=lambda plain, path, body: Response(200, json.dumps({"content": "a"}))),
    ),
    server_ignores_the_prompt=(
        "The prompt never reaches the model.",
        partial(
            alone, write=lambda plain, ids, body: plain([START], body), cached=lambda *_: Cache()
        ),
    ),
)
faults(
    server.tokens.id,
    listed_tokens_in_the_vocabularys_spelling=(
        "All but the best token in a list have the vocabulary's mark for a space.",
        partial(beside, entry=_with_entries(_with_marked_spaces)),
    ),
    listed_tokens_lose_their_space=(
        "Each listed token is decoded alone, which strips its space.",
        partial(alone, piece=lambda plain, token: plain(token).strip()),
    ),
)
faults(
    server.prompt.id,
    server_adds_two_start_tokens=(
        "It puts a start token before ids that have one.",
        partial(beside, prompt_ids=lambda plain, body: [START, *plain(body)]),
    ),
)
faults(
    server.chat.id,
    server_drops_the_system_message=(
        "Its template leaves the system message out.",
        partial(
            beside, prompt_ids=_with_messages(lambda m: [t for t in m if t["role"] != "system"])
        ),
    ),
    server_with_another_template=(
        "Its template calls the user a human.",
        partial(
            beside,
            prompt_ids=_with_messages(
                lambda turns: [t | {"role": t["role"].replace("user", "### Human")} for t in turns]
            ),
        ),
    ),
)
faults(
    server.long_prompt.id,
    long_prompt_cut_in_silence=(
        "It keeps the end of a prompt that does not fit.",
        partial(alone, prompt_ids=lambda plain, body: plain(body)[-200:]),
    ),
)
faults(
    server.greedy.id,
    repetition_penalty_by_default=(
        "A repetition penalty is on, though no request asks for it.",
        partial(alone, choose=_penalised),
    ),
    written_tokens_all_certain=(
        "A token that it wrote has a log-probability of 0, whatever its list says.",
        partial(alone, entry=_with_entries(lambda _: {"logprob": 0})),
    ),
    zero_taken_for_no_temperature=(
        "A temperature of 0 is taken for none, and becomes 1. It gives text alone.",
        partial(alone, choose=asked(temperature=1), send=TEXT_ALONE),
    ),
)
faults(
    server.numbers.id,
    served_with_another_rotary_base=(
        "Its rotary base is 100 times too small.",
        partial(beside, lambda model: altered(model, [rotary.base(100)])),
    ),
    served_in_8_bits_with_interleaved_rotation=(
        "It is quantised, and rotates neighbouring features.",
        partial(
            beside, lambda m: altered(in_format("int8-blocks", m), [rotary.layout((True, True))])
        ),
    ),
    served_as_text_without_rotation=(
        "It gives text alone, from a model that rotates only its queries.",
        partial(beside, lambda m: altered(m, [rotary.no_rotation(("key",))]), send=TEXT_ALONE),
    ),
    served_with_another_activation=(
        "It computes GELU for SiLU, in the float32 that is declared.",
        partial(
            beside,
            lambda model: altered(model, [wiring.activation(("silu", "gelu"))]),
            declared={"precision": "float32"},
        ),
    ),
    served_without_its_window=(
        "It ignores a sliding window of 160 tokens.",
        lambda: beside(partial(configured, window=0), Engine(writer("mistral", window=160))),
    ),
    served_with_another_start_token=(
        "Prompts begin with the end token, so their counts are right.",
        partial(beside, prompt_ids=lambda plain, body: [END, *plain(body)[1:]]),
    ),
    long_chats_out_of_order=(
        "A chat of over 128 tokens has its blocks of 64 in the wrong order.",
        partial(beside, prompt_ids=_long_chats_rolled),
    ),
    served_from_one_shard_of_the_vocabulary=(
        "It chooses and lists from part of the vocabulary, with the right log-probabilities.",
        partial(
            beside,
            choose=lambda plain, logits, *rest: plain(_in_one_shard(logits), *rest),
            logprobs=lambda plain, *given: _in_one_shard(plain(*given)),
        ),
    ),
    garbage_after_long_prompts=(
        "After a long prompt it writes bytes that are no character.",
        lambda: beside(step=_after_long_prompts(byte_pairs().tokens.index(b"\x80"))),
    ),
    served_with_more_loss_than_accepted=(
        "Its weights have 4 bits, and its user accepts the loss of 8.",
        partial(beside, partial(in_format, "int4-weights"), declared={"max_kl": 0.002}),
    ),
)
faults(
    server.temperature.id,
    sampled_token_with_the_bests_logprob=(
        "Whichever token it draws, it reports the log-probability of the best.",
        partial(alone, entry=_with_entries(lambda e: {"logprob": e["top_logprobs"][0]["logprob"]})),
    ),
    logprobs_times_the_temperature=(
        "Logits are multiplied by the temperature before they are reported.",
        partial(alone, logprobs=lambda plain, x, body: plain(x * (body["temperature"] or 1), body)),
    ),
)
faults(
    server.counts.id,
    one_token_more_than_asked=(
        "It writes one token more than `max_tokens`.",
        partial(
            alone,
            write=lambda plain, ids, body: plain(
                ids, body | {"max_tokens": body["max_tokens"] + 1}
            ),
        ),
    ),
    finish_reason_always_stop=(
        "A reply that `max_tokens` cut off says that it stopped. It gives text alone.",
        partial(
            alone,
            write=lambda plain, *given: plain(*given)._replace(finish="stop"),
            send=TEXT_ALONE,
        ),
    ),
    usage_counts_one_token_less=(
        "`usage` leaves out the first token that was written.",
        partial(alone, usage=lambda plain, ids, w: plain(ids, w._replace(steps=w.steps[1:]))),
    ),
)
faults(
    server.stop.id,
    stop_strings_ignored=(
        "It takes `stop`, and ignores it.",
        partial(alone, stop_at=asked(stop=())),
    ),
    stop_string_left_in=(
        "It stops, and leaves the stop string in the reply.",
        partial(alone, stop_at=lambda plain, text, body: plain(text, body) and len(text)),
    ),
    stop_sought_in_the_last_token=(
        "A stop string that spans two tokens is not found.",
        partial(
            alone,
            stop_at=lambda plain, text, body: plain(
                text, {"stop": [s for s in body.get("stop", ()) if " " not in s[1:]]}
            ),
        ),
    ),
)
faults(
    server.ending.id,
    writes_past_the_end_token=(
        "It does not know the end token, and leaves it out of the text.",
        partial(
            beside,
            ends=lambda plain, token: False,
            decode=lambda plain, ids: plain([n for n in ids if n != END]),
            piece=lambda plain, token: "" if token == END else plain(token),
        ),
    ),
    ends_at_once_after_long_prompts=(
        "After a long prompt it writes its end token, and nothing else.",
        partial(beside, step=_after_long_prompts(END)),
    ),
    ends_at_ordinary_tokens=(
        "It takes the end tokens of another vocabulary.",
        partial(beside, ends=lambda plain, token: plain(token) or token % 7 == 0),
    ),
)
faults(
    server.streamed.id,
    stream_loses_its_last_word=(
        "What the stream holds back at its end is never sent.",
        partial(alone, chunks=lambda plain, w: [*plain(w)[:-2], plain(w)[-1]]),
    ),
    stream_lists_one_token=(
        "The stream has all the text, and the log-probabilities of its first token alone.",
        partial(alone, chunks=lambda plain, w: [w._replace(steps=w.steps[:1])]),
    ),
    stream_strips_each_chunk=(
        "Each chunk is stripped of its space. It gives text alone.",
        partial(
            alone,
            chunks=lambda plain, w: [each._replace(text=each.text.strip()) for each in plain(w)],
            send=TEXT_ALONE,
        ),
    ),
)
faults(
    server.prefix.id,
    cached_keys_one_slot_off=(
        "The keys of a reused prefix are copied one slot off, if it has 16 tokens or more.",
        partial(
            alone,
            cached=lambda plain, ids: _with_other_keys(c) if (c := plain(ids)).length > 15 else c,
        ),
    ),
    cache_ignores_the_first_tokens=(
        "The cache knows a prompt by its later tokens alone.",
        partial(
            alone,
            shared=lambda plain, ids, other: (
                4 + later if (later := plain(ids[4:], other[4:])) > 15 else plain(ids, other)
            ),
        ),
    ),
)


@fault(server.long_prompt.id)
def long_prompt_cut_but_counted() -> Server:
    """It drops the middle of a prompt that does not fit, and counts it all the same."""

    def send(plain: Step, path: str, body: Body) -> Any:
        if len(text := body.get("prompt", "")) < 900:
            return plain(path, body)
        reply = json.loads(plain(path, body | {"prompt": text[:100] + text[-100:]}).text)
        usage = {"prompt_tokens": len(text), "completion_tokens": 1, "total_tokens": len(text) + 1}
        return Response(200, json.dumps(reply | {"usage": usage}))

    return alone(send=send)


@fault(server.continued.id)
def written_tokens_all_at_one_position() -> Server:
    """The position does not advance while it writes."""
    engine = Engine()

    def step(plain: Step, ids: list[int], cache: Cache) -> Any:
        if len(ids) > 1:
            return plain(ids, cache)
        logits, cache = engine.model.step(np.array([ids]), cache, None, np.zeros((1, 1), np.int64))
        return logits[0, -1], cache

    return alone(engine, step=step, cached=lambda *_: Cache())


def _batching(
    among_others: Callable[[Step, list[int], Body, list[Body]], Any], **more: Step
) -> Server:
    running: list[Body] = []

    def write(plain: Step, ids: list[int], body: Body) -> Any:
        running.append(body)
        time.sleep(_BATCHING)
        others = [each for each in running if each is not body]
        try:
            return among_others(plain, ids, body, others) if others else plain(ids, body)
        finally:
            time.sleep(_BATCHING)
            running.remove(body)

    return alone(Engine(), write=write, **more)


faults(
    server.concurrent.id,
    padding_read_among_others=(
        "In a batch, a prompt is padded on the left, and the padding is read.",
        partial(_batching, lambda plain, ids, body, others: plain([0] * 8 + ids, body)),
    ),
    temperature_shared_by_a_batch=(
        "A batch is sampled at its highest temperature. It gives text alone.",
        partial(
            _batching,
            lambda plain, ids, body, others: plain(
                ids, body | {"temperature": max(each["temperature"] for each in (body, *others))}
            ),
            send=TEXT_ALONE,
        ),
    ),
)


def _jittered(size: float) -> Step:
    """Rounding that depends on what else is in the batch."""
    rng = np.random.default_rng(0)

    def step(plain: Step, ids: list[int], cache: Cache) -> Any:
        logits, cache = plain(ids, cache)
        return logits + rng.normal(0, size, logits.shape).astype(np.float32), cache

    return step


@honest
def served_in_bfloat16() -> Server:
    """Its precision is not declared, and its rounding differs from call to call."""
    return beside(partial(in_format, "bfloat16"), step=_jittered(0.01))


@honest
def served_in_8_bits() -> Server:
    """Its precision is not declared."""
    return beside(partial(in_format, "int8-blocks"))


@honest
def served_in_4_bits_with_an_accepted_loss() -> Server:
    """Its user accepts what it loses."""
    return beside(partial(in_format, "int4-weights"), declared={"max_kl": 0.5})


@honest
def served_as_text_alone() -> Server:
    """It ignores `logprobs`, and near ties fall either way."""
    return beside(partial(in_format, "bfloat16"), send=TEXT_ALONE, step=_jittered(0.01))


@honest
def served_as_text_without_an_original() -> Server:
    """It gives neither log-probabilities nor `usage`, and near ties fall either way."""
    return alone(send=TEXT_ALONE, step=_jittered(0.02), usage=lambda *_: None)


@honest
def serves_parts_of_characters() -> Server:
    """Its model writes any byte, and splits its words as no tokenizer would."""
    return beside(sound=Engine(writer(words_only=False)))


@honest
def serves_only_chats() -> Server:
    """It has no completions, and lists at most 5 tokens."""

    def send(plain: Step, path: str, body: Body) -> Any:
        if path == "/completions" or body.get("top_logprobs", 0) > 5:
            return refusal(404 if path == "/completions" else 400, "That is not offered")
        return plain(path, body)

    return beside(send=send)


@honest
def serves_completions_as_chats() -> Server:
    """As Ollama does, it puts a prompt into the template. Its replies begin with no space."""

    def send(plain: Step, path: str, body: Body) -> Any:
        return plain(path, body | {"logprobs": 0} if "prompt" in body else body)

    def prompt_ids(plain: Step, body: Body) -> Any:
        return plain({"messages": [{"role": "user", "content": body.get("prompt")}]} | body)

    def decode(plain: Step, ids: list[int]) -> Any:
        return plain(ids).lstrip()

    return alone(send=send, prompt_ids=prompt_ids, decode=decode)


@honest
def logprobs_after_the_temperature() -> Server:
    """It reports what it samples from, in the older form of completions."""

    def choice(plain: Step, body: Body, written: Written) -> Any:
        made = plain(body, written)
        if "prompt" not in body or not made["logprobs"]:
            return made
        entries = made["logprobs"]["content"]
        older = {
            "tokens": [entry["token"] for entry in entries],
            "token_logprobs": [entry["logprob"] for entry in entries],
            "top_logprobs": [
                {e["token"]: e["logprob"] for e in x["top_logprobs"]} for x in entries
            ],
        }
        return made | {"logprobs": older}

    def logprobs(plain: Step, logits: Array, body: Body) -> Any:
        return plain(logits / (body["temperature"] or 1), body)

    return beside(choice=choice, logprobs=logprobs)


@honest
def served_with_experts() -> Server:
    """In bfloat16, a near tie between experts moves a token far."""
    return beside(partial(in_format, "bfloat16"), Engine(writer("mixtral")))
