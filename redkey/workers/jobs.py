"""Runs the parts of a run side by side, each job with a worker of its own."""

from collections import deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack
from queue import SimpleQueue
from threading import Lock, Thread

from redkey.api.cases import Loaded
from redkey.api.environment import cores
from redkey.api.request import Request
from redkey.workers.parts import Part
from redkey.workers.supervisor import Event, Supervisor

# Each worker imports torch for itself, which takes seconds and hundreds of megabytes.
_MOST_BY_DEFAULT = 4

Numbered = tuple[int, Event]  # with the number of its part


def run_parts(
    request: Request, parts: Sequence[Part], jobs: int | None
) -> Generator[Numbered, None, None]:
    """Each part's events, as they come. No worker outlives them."""
    if request.against is not None:  # or else each job would load the original
        jobs = 1
    jobs = min(jobs or min(cores(), _MOST_BY_DEFAULT), len(parts))
    waiting, loading = deque(enumerate(parts)), Lock()
    events: SimpleQueue[Numbered | Exception | None] = SimpleQueue()

    def job(supervisor: Supervisor) -> None:
        try:
            for event in _take_parts(supervisor, waiting, loading):
                events.put(event)
        except Exception as error:
            events.put(error)
        events.put(None)

    with ExitStack() as supervisors:
        for _ in range(jobs):
            supervisor = Supervisor(request, among_others=len(parts) > 1)
            supervisors.callback(supervisor.close)
            Thread(target=job, args=[supervisor], daemon=True).start()
        for _ in range(jobs):
            while (event := events.get()) is not None:
                if isinstance(event, Exception):
                    raise event
                yield event


def _take_parts(
    supervisor: Supervisor, waiting: deque[tuple[int, Part]], loading: Lock
) -> Iterator[Numbered]:
    """Only loading shows a model to be large, so one part loads at a time.

    After a large one, the next loads only when that is done with.
    """
    while waiting:
        supervisor.start()
        with loading:
            if not waiting:
                return
            number, part = waiting.popleft()
            events = supervisor.run(part)
            for event in events:
                yield number, event
                if isinstance(event, Loaded) and not event.large:
                    break
        yield from ((number, event) for event in events)
