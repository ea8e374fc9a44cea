"""A running server answers as its checkpoint does, whatever else it is doing.

Log-probabilities are [tokens written, tokens listed], with NaN where one side lists none.
"""

import re
from collections.abc import Container, Iterator, Sequence
from math import isfinite

import numpy as np

from redkey_spec.claim import claim
from redkey_spec.claims.tokenizer import where_they_part
from redkey_spec.inputs import Floats
from redkey_spec.relations import Exact, Relation, Same, Share
from redkey_spec.replies import Reply, Request, Token
from redkey_spec.texts import shared_start, spelt

_API = "OpenAI's API reference, completions and chat completions"
_ITSELF = "The original itself"
_ANSWERS = ["server.output"]
_REPEATS = ["server.prefix"]  # for a claim that sends one prompt twice

WITH_THE_ORIGINAL = "the original and the server"
NEAR_TIE = 1.0  # nats: between tokens that are closer, coarse rounding may choose either
_EQUAL = 1e-3  # nats: a server may choose from its logits, and report them rounded
# Of the tokens: those at which bfloat16 may take the other side of a near tie, which is some 2%;
# and those that rounding may take beyond its bound.
_PARTINGS, _STRAYS = 0.05, 0.01
_RESOLUTION = 0.25  # of the tokens: so many must show if they are wrong


@claim("server.output", source=_API)
def output(problem: str) -> Exact:
    """A valid request gets a reply of the usual form."""
    return Exact(not problem, f"The reply is not of the usual form: {problem}")


@output.clause
def finite(reply: Reply) -> Exact:
    sound = all(isfinite(token.logprob) and token.logprob <= _EQUAL for token in reply.tokens)
    return Exact(sound, "A token that it wrote has a log-probability above 0, or none")


@output.clause
def varies(replies: Sequence[Reply]) -> Exact:
    alike = all(
        (each.text, each.tokens) == (replies[0].text, replies[0].tokens) for each in replies
    )
    return Exact(not alike, "Every prompt gets the same reply")


@claim("server.tokens", source=_API, rests_on=_ANSWERS)
def tokens(reply: Reply) -> Exact:
    """The texts of the tokens that are listed join up to the reply."""

    def comparable(text: str) -> str:
        """Servers list a character's parts in many ways, and a part may begin with a space."""
        return text if reply.text.isascii() else re.sub(r"[^!-~]", "", text)

    joined, whole = comparable(reply.joined(reply.tokens)), comparable(reply.text)
    if reply.finish != "length" and comparable(reply.joined(reply.tokens[:-1])) == whole:
        joined = whole  # the last is its end token
    if not reply.tokens:
        return Exact(not whole, "This reply has no `logprobs`, though others have")
    ours, due = where_they_part(joined, whole)
    return Exact(joined == whole, f"The tokens join up to {ours}, and the reply is {due}")


@tokens.clause
def known(texts: Sequence[str], vocabulary: Container[str]) -> Exact:
    """Only the original's tokens can be compared. A server may have a few more."""
    unknown = [text for text in texts if text not in vocabulary]
    return Exact(
        len(unknown) <= len(texts) // 2,
        f"Most tokens that it lists are not the original's, such as {spelt(''.join(unknown[:1]))}",
    )


@claim("server.prompt", source=_ITSELF, rests_on=_ANSWERS)
def prompt(counted: int, due: int) -> Exact:
    """A prompt has as many tokens as the original's tokenizer gives, with its start token."""
    return Exact(counted == due, f"It read {counted:,} tokens, and the original gives {due:,}")


@claim(
    "server.chat", source="The original's chat template", rests_on=_ANSWERS, consults=[prompt.id]
)
def chat(counted: int, due: int) -> Exact:
    """A chat has as many tokens as the original's template gives, with its system message."""
    return prompt(counted, due)


@claim("server.long_prompt", source=_API, rests_on=_ANSWERS)
def long_prompt(counted: int, least: int) -> Exact:
    """A long prompt is refused or read whole, and never cut in silence."""
    return Exact(
        counted >= least, f"Of {least:,} tokens or more it read {counted:,}, with no error"
    )


@long_prompt.clause
def reads(part: str, reply: Reply, changed: Reply) -> Exact:
    """A server may count the tokens that it drops."""
    complaint = f"It takes a prompt beyond its limit, and the {part} of that has no effect at all"
    return Exact(reply.tokens != changed.tokens, complaint)


@claim("server.greedy", source=_API, rests_on=_ANSWERS, consults=[tokens.id])
def greedy(reply: Reply) -> Iterator[Exact]:
    """At a temperature of 0 it writes its likeliest token."""
    for index, token in enumerate(reply.tokens):
        best = max(token.top, key=token.top.__getitem__, default="")
        lead = token.top.get(best, token.logprob) - token.logprob
        complaint = f"As token {index} it wrote {spelt(token.text)}, though it puts {spelt(best)}"
        yield Exact(lead <= _EQUAL, f"{complaint} {lead:.2g} nats higher")
    yield from as_listed(reply)


@greedy.clause
def as_listed(reply: Reply) -> Iterator[Exact]:
    """A token is no likelier than its list says, or than the list's last if it is not there."""
    for index, (text, logprob, top) in enumerate(reply.tokens):
        if top and text and text.isascii():  # a character's parts may share one entry
            most = top.get(text, min(top.values()))
            yield Exact(
                logprob <= most + _EQUAL,
                f"Token {index}, {spelt(text)}, has a log-probability of {logprob:.3g}, and by "
                f"its own list at most {most:.3g}",
            )


@greedy.clause
def same_answer(one: Reply, other: Reply, between: str) -> Iterator[Relation]:
    """Of two greedy replies. A near tie may part them, and what follows is not compared."""
    if one.tokens and other.tokens:
        texts = [[token.text for token in reply.tokens] for reply in (one, other)]
        shared = shared_start(*texts)
        yield from greedy(other)
        complaint = f"{{place}} is {{gap:.2g}} nats apart between {between}"
        yield Same(*side_by_side(one.tokens[: shared + 1], other.tokens), complaint=complaint)
        longer = max(one.tokens, other.tokens, key=len)
        if shared < min(map(len, texts)) or any(map(_is_a_near_tie, longer[shared:][:1])):
            return
    elif _may_have_parted(one, other):
        return  # `seldom_part` counts these
    texts_part = "{} and {}".format(*where_they_part(one.text, other.text))
    yield Exact(one.text == other.text, f"The text differs between {between}: {texts_part}")
    finishes = f"{one.finish!r} and {other.finish!r}"
    yield Exact(
        one.finish == other.finish, f"`finish_reason` differs between {between}: {finishes}"
    )


@greedy.clause
def seldom_part(one: Reply, other: Reply, written: int) -> Share:
    """From text alone a near tie can't be seen, but few tokens are one."""
    agreed = written * shared_start(one.text, other.text) // max(len(one.text), 1)
    parted = int(one.text != other.text)
    return Share("tokens at which two replies part", parted, 0, _PARTINGS, agreed + parted)


def side_by_side(one: Sequence[Token], other: Sequence[Token]) -> tuple[Floats, Floats]:
    """What two replies list. If one's best is not in the other's list, it is below all of that."""
    pairs = list(zip(one, other, strict=False))
    both = np.full((2, len(pairs), max(len(a.top) for a, _ in pairs) or 1), np.nan)
    for row, (a, b) in enumerate(pairs):
        lowest = min(b.top.values(), default=np.nan)
        for column, (text, logprob) in enumerate(a.top.items()):
            both[:, row, column] = logprob, b.top.get(text, np.nan if column else lowest)
    return both[0], both[1]


def _may_have_parted(one: Reply, other: Reply) -> bool:
    """From text alone: at some token they chose differently, if only the end token."""
    short, long = sorted((one, other), key=lambda reply: len(reply.text))
    return not long.text.startswith(short.text) or (
        short.finish == "stop" and short.text != long.text
    )


def _is_a_near_tie(token: Token) -> bool:
    """With a token that has no text too, as the end token may not."""
    others = 1 - np.exp(list(token.top.values())).sum()
    rival = max([np.log(max(others, 1e-30)), *sorted(token.top.values())[:-1]])
    return bool(token.logprob - rival < NEAR_TIE)


@claim(
    "server.numbers",
    source=_ITSELF,
    rests_on=["server.greedy"],
    consults=[prompt.id, chat.id, tokens.id],
)
def numbers(logprobs: Floats, originals: Floats) -> Same:
    """Its log-probabilities are the original's up to rounding, in short texts and long ones."""
    complaint = "{place} is {gap:.2g} nats from the original's"
    return Same(originals, logprobs, WITH_THE_ORIGINAL, complaint=complaint)


@numbers.clause
def best(logprobs: Floats, originals: Floats) -> Same:
    """Of each greedy token, and of the original's best. A list may leave that one out."""
    complaint = "the best in {place} is {gap:.2g} nats from the original's best"
    return Same(originals[:, None], logprobs[:, None], WITH_THE_ORIGINAL, complaint=complaint)


@numbers.clause
def mostly_the_best(behind: Floats, bound: float) -> Share:
    """From text alone: each greedy token is the original's best, or within rounding of it."""
    name = f"tokens more than {bound:.2g} nats behind the original's best"
    return Share(name, behind > bound, 0, _STRAYS, needed=_RESOLUTION)


@numbers.clause
def never_far_behind(behind: Floats, bound: float) -> Exact:
    worst = int(behind.argmax()) if len(behind) else 0
    lead = float(behind.max(initial=0))
    return Exact(lead <= bound, f"Token {worst} is {lead:.2g} nats behind the original's best")


@numbers.clause
def quality(loss: float, accepted: float, figures: str) -> Exact:
    return Exact(loss <= accepted, f"It loses more than max_kl={accepted:g} accepts. {figures}")


@claim("server.prefix", source="GPT, section 3.1", rests_on=[greedy.id], consults=[numbers.id])
def prefix(cold: Reply, warm: Reply) -> Iterator[Relation]:
    """A reply is the same cold and after another prompt that begins alike."""
    yield from same_answer(cold, warm, "its first reply and the one after a shared prefix")


@prefix.clause
def own_start(first: Sequence[Token], second: Sequence[Token]) -> Exact:
    """A cache that knows a block by its own tokens gives one prompt the keys of another."""
    return Exact(first != second, "A prompt gets the very numbers of one with another first word")


@claim("server.streamed", source=_API, rests_on=_REPEATS)
def streamed(whole: Reply, stream: Reply) -> Iterator[Relation]:
    """A reply is the same streamed and whole."""
    yield from same_answer(whole, stream, "the whole reply and the stream")
    if whole.usage and stream.usage and whole.text == stream.text:
        yield Exact(
            whole.usage == stream.usage, f"The stream has {stream.usage}, not {whole.usage}"
        )


@claim(
    "server.temperature",
    source=_API,
    rests_on=_REPEATS,
    variants={
        "after_temperature": "Log-probabilities are taken after dividing by the temperature."
    },
)
def temperature(cold: Floats, warm: Floats, divisor: float) -> Same:
    """Log-probabilities do not depend on the temperature."""
    if divisor != 1:  # their sum is not known, so each is taken from the best
        cold, warm = cold - cold[:, :1], (warm - warm[:, :1]) * divisor
    return Same(cold, warm, complaint="the temperature moves {place} by {gap:.2g} nats")


@claim("server.counts", source=_API, rests_on=_ANSWERS, consults=[numbers.id])
def counts(request: Request, reply: Reply, found: int | None) -> Iterator[Exact]:
    """`max_tokens`, `finish_reason` and `usage` agree with what came back.

    `found` is the number of tokens in the text, if that can be told. The end token is not in it.
    """
    most, finish, usage = request.max_tokens, reply.finish, reply.usage
    yield Exact(finish in ("stop", "length"), f"`finish_reason` is {finish!r}")
    least = found or len(reply.text.split())
    yield Exact(least <= most, f"It wrote {least} tokens or more, and `max_tokens` is {most}")
    written = usage.written if usage else found
    is_due = written is None or (written == most if finish == "length" else written <= most)
    yield Exact(is_due, f"`finish_reason` is {finish!r} after {written} of {most} tokens")
    if usage:
        yield Exact(usage.total == usage.prompt + usage.written, f"{usage} does not add up")
        fits = usage.written >= least if found is None else 0 <= usage.written - found <= 1
        fits &= found is None or finish == "stop" or usage.written == found
        yield Exact(fits, f"`usage` counts {usage.written} tokens, and the reply has {least}")


@counts.clause
def with_more_room(reply: Reply, longer: Reply) -> Iterator[Exact]:
    """The same prompt again, with a larger `max_tokens`."""
    goes_on = longer.text.startswith(reply.text) and longer.text != reply.text
    complaint = "`finish_reason` is 'stop', but with a larger `max_tokens` the reply goes on"
    yield Exact(not (goes_on and reply.finish == "stop"), complaint)
    if reply.usage and longer.usage:
        first, second = reply.usage.prompt, longer.usage.prompt
        yield Exact(first == second, f"`usage` gives one prompt {first} tokens, and then {second}")


@claim(
    "server.stop",
    source=_API,
    rests_on=_REPEATS,
    consults=[streamed.id],
    variants={
        "withholds_a_beginning": "If `max_tokens` cuts a stream off in what may begin a stop "
        "string, the tokens that it held back are not sent."
    },
)
def stop(whole: Reply, stopped: Reply, strings: Sequence[str]) -> Iterator[Exact]:
    """A reply ends just before its first stop string, and says so."""
    for string in strings:
        complaint = f"The reply {spelt(stopped.text)} holds its stop string {spelt(string)}"
        yield Exact(string not in stopped.text, complaint)
    if whole.text.startswith(stopped.text):  # or else a near tie has parted them
        spans = sorted((at, at + len(s)) for s in strings if (at := whole.text.find(s)) >= 0)
        # A string that lies within the first is complete sooner, so the reply may end there.
        cuts = [start for start, past in spans if past <= spans[0][1]]
        end = len(stopped.text) if len(stopped.text) in cuts else min(cuts, default=None)
        due, finish = whole.text[:end], whole.finish if end is None else "stop"
        yield Exact(stopped.text == due, f"The reply is {spelt(stopped.text)}, not {spelt(due)}")
        yield Exact(
            stopped.finish == finish, f"`finish_reason` is {stopped.finish!r}, not {finish!r}"
        )
        if whole.usage and stopped.usage:
            ours, most = stopped.usage.written, whole.usage.written
            yield Exact(ours <= most, f"`usage` counts {ours} tokens, and {most} without `stop`")


@claim("server.ending", source=_ITSELF, rests_on=[numbers.id])
def ending(lead: float, bound: float) -> Exact:
    """A reply ends where the original writes an end token, and nowhere else.

    `lead` is that of an end token over all others, at the place where it was largest.
    """
    return Exact(lead <= bound, f"It wrote on where the original ends, by {lead:.2g} nats")


@ending.clause
def not_before(behind: float, bound: float) -> Exact:
    complaint = f"It stopped where an end token is {behind:.2g} nats behind the original's best"
    return Exact(behind <= bound, complaint)


@ending.clause
def unwritten(text: str, end: str) -> Exact:
    return Exact(not text.endswith(end), f"The reply ends with its end token, {spelt(end)}")


@claim("server.continued", source="GPT, section 3.1", rests_on=[*_REPEATS, counts.id])
def continued(rest: Reply, resumed: Reply) -> Iterator[Relation]:
    """A reply goes on in the same way when its own beginning is added to the prompt."""
    yield from same_answer(rest, resumed, "the unbroken reply and the continued one")


@claim("server.concurrent", source="GPT, section 3.1", rests_on=_REPEATS)
def concurrent(alone: Reply, among_others: Reply) -> Iterator[Relation]:
    """A reply is the same alone and among concurrent requests of other lengths and options."""
    yield from same_answer(alone, among_others, "its reply alone and among others")
