"""Fine-tuning on conversations: the model learns the replies, and not what they answer."""

from collections.abc import Iterator

from redkey_properties.data.harness.cases import AllBatches
from redkey_properties.data.harness.pipeline import Pipeline
from redkey_properties.data.harness.totals.chats import ChatCounts
from redkey_properties.engine.findings import Stop
from redkey_properties.engine.properties import given
from redkey_properties.engine.registry import holds
from redkey_properties.subjects.batches import Batches
from redkey_spec.claims import chat
from redkey_spec.relations import Exact


@holds(chat.replies, Batches)
@given(AllBatches(ChatCounts))
def replies(pipeline: Pipeline, found: ChatCounts) -> Iterator[Exact]:
    """The totals try every convention. The first misfit of the nearest one is judged."""
    facts, (opening, closings) = pipeline.facts, found.marks()
    if not found.replies and facts.scored != "everything":
        declared = bool(facts.reply or facts.scored)
        yield from chat.some_reply(found.replies, opening, declared, found.has_chat_tokens)
        raise Stop(found.without_replies(opening))
    if first := found.misfits[found.convention].first:
        chats, leeway = first
        yield chat.replies(chats.conversations, found.convention, leeway)
    yield from chat.ends_of_turn(found.replies, found.closed, found.unended, closings)
