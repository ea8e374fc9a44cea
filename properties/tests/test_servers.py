"""What is said of a server's faults, and how its replies are read."""

import json
from dataclasses import replace

import pytest

from redkey_properties.engine.options import Options
from redkey_properties.engine.runner import SubjectRun
from redkey_properties.reference.server import Engine, Written, refusal
from redkey_properties.selftest.catalogue import servers, specimens
from redkey_properties.serving import visit, wire
from redkey_spec.claims import CLAIMS, server
from redkey_spec.relations import all_hold
from redkey_spec.replies import Reply, Token, Usage

SPECIMENS = {specimen.name: specimen for specimen in specimens()}


def result(subject, claim):
    return SubjectRun(subject, Options()).result(CLAIMS[claim])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "cause", "words"),
    [
        ("server_adds_two_start_tokens", "text.two_starts", ""),
        ("server_drops_the_system_message", "chat.system_lost", ""),
        ("server_with_another_template", "chat.other_template", ""),
        ("repetition_penalty_by_default", "sampling.penalty", ""),
        ("stop_string_left_in", "stop.kept", ""),
        ("served_with_another_rotary_base", "rotary.base", "The rotary base is 100;"),
        ("served_without_its_window", "window.ignored", "starts at about position 16"),
    ],
)
def test_the_cause_is_named(name, cause, words):
    found = result(SPECIMENS[name].build(), SPECIMENS[name].breaks)
    assert found.causes == (cause,)
    assert words in " ".join(found.notes)


@pytest.mark.slow
def test_few_bits_are_no_pass_until_their_loss_is_accepted():
    accepted = servers.served_in_4_bits_with_an_accepted_loss()
    undeclared = result(replace(accepted, max_kl=None), "server.numbers")
    assert undeclared.verdict == "inconclusive"
    assert "KL divergence" in undeclared.message
    assert "KL divergence" in result(accepted, "server.numbers").coverage


@pytest.mark.parametrize(
    ("ignored", "claim"),
    [
        ({"stream": False}, "server.streamed"),
        ({"temperature": 0}, "server.temperature"),
        ({"logprobs": 0, "top_logprobs": 0}, "server.tokens"),
    ],
)
def test_a_parameter_that_is_ignored_earns_no_pass(ignored, claim):
    found = result(servers.alone(send=servers.asked(**ignored)), claim)
    assert (found.verdict, found.message[:14]) == ("skipped", "Let the server")


@pytest.mark.parametrize(("keeps_the_start", "verdict"), [(True, "variant"), (False, "fail")])
def test_a_stream_may_withhold_each_token_that_may_begin_a_stop_string(keeps_the_start, verdict):
    """As llama-server does, where the stop string begins with "so"."""
    engine = Engine()

    def write(plain, ids, body):
        text = f"{len(ids)} process was also"
        if body.get("stop") == ["so§§"]:
            return Written(text.split()[0] * keeps_the_start, "length", [])
        end = engine.stop_at(text, body)
        return Written(text[:end], "length" if end is None else "stop", [])

    assert result(servers.alone(engine, write=write), "server.stop").verdict == verdict


@pytest.mark.parametrize(("text", "holds"), [("a", True), ("ab", True), ("abcde", False)])
def test_a_stop_string_within_the_first_may_end_the_reply(text, holds):
    rule = server.stop(Reply("abcdefg", "length"), Reply(text, "stop"), ["bcd", "c", "f"])
    assert all_hold(rule) == holds


@pytest.mark.parametrize(("finish", "holds"), [("stop", True), ("length", False)])
def test_from_text_alone_an_end_token_may_be_a_near_tie(finish, holds):
    assert all_hold(server.same_answer(Reply("a b", "length"), Reply("a", finish), "")) == holds


def test_usage_is_held_to_a_reply_that_was_stopped():
    whole = Reply("a b c", "length", Usage(1, 3, 4))
    assert all_hold(server.stop(whole, Reply("a ", "stop", Usage(1, 2, 3)), ["b"]))
    assert not all_hold(server.stop(whole, Reply("a ", "stop", Usage(1, 4, 5)), ["b"]))


@pytest.mark.parametrize("is_chat", [False, True])
def test_only_a_chat_may_drop_its_first_space(is_chat):
    reply = Reply("a", "length", tokens=(Token(" a", 0, {}),), is_chat=is_chat)
    assert server.tokens(reply).holds == is_chat


def test_a_500_is_an_error_with_its_request():
    def send(plain, path, body):
        return refusal(500, "Bad byte") if "🙂" in body.get("prompt", "") else plain(path, body)

    found = result(servers.alone(send=send), "server.output")
    assert (found.verdict, found.message) == ("error", "The server answered 500: Bad byte.")
    assert found.evidence[0].text.startswith("curl /completions")


def test_no_more_is_sent_than_is_stated(monkeypatch):
    monkeypatch.setattr(visit, "allowance", lambda profile: visit.Allowance(9, 10**6))
    sent = []
    subject = servers.alone(Engine(), send=lambda plain, *given: sent.append(1) or plain(*given))
    results = SubjectRun(subject, Options()).run()
    assert len(sent) == 9
    assert {each.claim: each.verdict for each in results}["server.concurrent"] == "inconclusive"


def test_both_forms_of_logprobs_are_read_alike():
    top = {" a": -0.5, " b": -1.0, "\ufffd": -2.0, " c": -9999.0}
    older = {"tokens": [" a"], "token_logprobs": [-0.5], "top_logprobs": [top]}
    listed = [{"token": text, "logprob": value} for text, value in top.items()]
    listed.append({"token": " ", "logprob": -3.0, "bytes": [32, 226]})
    newer = {"content": [{"token": " a", "logprob": -0.5, "top_logprobs": listed}]}
    for logprobs in older, newer:
        whole = json.dumps({"choices": [{"text": " a", "logprobs": logprobs}]})
        for text in whole, f": ping\r\n\r\ndata: {whole}\r\n\r\ndata: [DONE]\r\n\r\n":
            assert wire.reply_in(text).tokens == (Token(" a", -0.5, {" a": -0.5, " b": -1.0}),)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("<html>", "not JSON"),
        ("[" * 10**5, "not JSON"),
        ('{"choices": []}', "no choice"),
        ('{"choices": [{"text": 3}]}', r"choices\[0\].text"),
        ('{"choices": [{"text": "a"}, {"text": "b"}]}', "several choices"),
        ('{"usage": {"prompt_tokens": -1}}', "prompt_tokens"),
    ],
    ids=["html", "deep", "empty", "number", "two", "negative"],
)
def test_another_shape_is_named(text, words):
    with pytest.raises(wire.Malformed, match=words):
        wire.reply_in(text)
