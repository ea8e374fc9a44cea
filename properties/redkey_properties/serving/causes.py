"""Known mistakes in the text around a server's model. Those in the model are the ports' causes."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from redkey_properties.engine.diagnose import Cause
from redkey_properties.serving.caller import ServerCaller
from redkey_spec.claims import server
from redkey_spec.replies import Chat, Reply, Request


@dataclass(frozen=True)
class Counted:
    """How many tokens the server read of several prompts. The one that failed is first."""

    caller: ServerCaller
    counts: Mapping[Any, int]

    def due(self, prompt: str | Chat) -> int:
        return len(self.caller.original.ids(prompt))

    def are(self, count: Callable[[Any], int]) -> bool:
        return all(count(prompt) == ours for prompt, ours in self.counts.items())

    @property
    def has_a_start(self) -> bool:
        return bool(self.caller.original.tokenizer.boundaries[0])


def _unopened(counted: Counted, _: None) -> bool:
    reading = counted.caller.original.tokenizer.reading("unopened")
    return reading is not None and counted.are(lambda chat: len(reading.chat(chat)))


def _only_without_a_system_message(counted: Counted, _: None) -> bool:
    wrong = {bool(chat[0]) for chat, ours in counted.counts.items() if ours != counted.due(chat)}
    return wrong == {False} and any(chat[0] for chat in counted.counts)


def _stripped(prompt: str | Chat) -> str | Chat:
    return prompt.strip() if isinstance(prompt, str) else tuple(map(str.strip, prompt))


def _is_framed(counted: Counted, _: None) -> bool:
    chats = counted.caller.original.tokenizer.subject.chat
    return bool(chats) and counted.are(lambda text: counted.due(("", text)))


_STARTS = (
    Cause(
        "text.two_starts",
        "the start token is added twice",
        lambda c, _: c.has_a_start and c.are(lambda prompt: c.due(prompt) + 1),
    ),
    Cause(
        "text.start_added",
        "it adds one token to every prompt, such as a start token, and the original adds none",
        lambda c, _: c.are(lambda prompt: c.due(prompt) + 1),
    ),
    Cause(
        "text.no_start",
        "the start token is missing",
        lambda c, _: c.has_a_start and c.are(lambda prompt: c.due(prompt) - 1),
    ),
)
_STRIP = Cause(
    "text.strip",
    "it strips white space from the text's ends",
    lambda c, _: c.are(lambda prompt: c.due(_stripped(prompt))),
)
OF_A_PROMPT = (
    *_STARTS,
    _STRIP,
    Cause("text.templated", "it puts a plain prompt into the chat template", _is_framed),
)
OF_A_CHAT = (
    *_STARTS,
    _STRIP,
    Cause(
        "chat.system_lost",
        "the system message is left out",
        lambda c, _: c.are(lambda chat: c.due(("", *chat[1:]))),
    ),
    Cause("chat.unopened", "the template does not open the assistant's turn", _unopened),
    Cause(
        "chat.default_system",
        "its chat template is not the original's: without a system message, one of the two adds "
        "its own",
        _only_without_a_system_message,
    ),
    Cause(
        "chat.other_template",
        "its chat template is not the original's, since plain prompts have the right tokens",
        lambda c, _: c.caller.trial.verdict(server.prompt).held,
    ),
)


class Stopped(NamedTuple):
    whole: str
    stopped: str
    string: str


def _is_kept(e: Stopped, _: None) -> bool:
    return e.string in e.stopped and e.stopped != e.whole and e.whole.startswith(e.stopped)


OF_A_STOP = (
    Cause("stop.kept", "it stops, but leaves the stop string in the reply", _is_kept),
    Cause(
        "stop.ignored",
        "it writes on as if there were no stop string",
        lambda e, _: e.stopped == e.whole,
    ),
)


class Choice(NamedTuple):
    """Of a token that was not the best."""

    best: str
    before: str  # all the text


def own_choices(request: Request, reply: Reply) -> Iterator[Choice]:
    before = "".join(request.prompt)
    for text, logprob, top in reply.tokens:
        if top and top[best := max(top, key=top.__getitem__)] > logprob:
            yield Choice(best, before)
        before += text


PENALTY = Cause(
    "sampling.penalty",
    "a repetition penalty is on by default: each best token that it passed over had come before",
    lambda choices, _: len(choices) > 2 and all(best in before for best, before in choices),
)
