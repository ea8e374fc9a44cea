"""Runs the parts of a run side by side, each job with a worker of its own."""

import os
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from threading import Lock

from redkey.api.candidates import Loaded
from redkey.api.request import Request
from redkey.workers.checker import Checker, loading_limit
from redkey.workers.parts import Portion, Refused
from redkey.workers.supervisor import Event, supervise
from redkey_properties.processes.pool import cores, side_by_side
from redkey_properties.processes.worker import TUNED, Worker
from redkey_spec.errors import UsageError

# Each worker imports torch for itself, which takes seconds and hundreds of megabytes.
_MOST_BY_DEFAULT = 4

Numbered = tuple[int, Event]  # with the number of its part


def run_parts(
    request: Request, parts: Sequence[Portion], jobs: int | None
) -> Generator[Numbered, None, None]:
    """Each part's events, as they come. No worker outlives them."""
    if request.against is not None:  # or else each job would load the original
        jobs = 1
    jobs = min(jobs or min(cores(), _MOST_BY_DEFAULT), len(parts))
    waiting, loading = deque(enumerate(parts)), Lock()
    timeout, among_others = request.loading.timeout, len(parts) > 1

    def events_of(worker: Worker, part: Portion) -> Iterator[Event]:
        try:
            yield from supervise(worker, part, timeout)
        except UsageError as error:
            worker.dismiss()  # it may be in the middle of the part
            if not (part.targets and among_others):
                raise
            yield Refused(str(error))

    def job(worker: Worker) -> Iterator[Numbered]:
        """Only loading shows a model to be large, so one part loads at a time.

        After a large one, the next loads only when that is done with.
        """
        while waiting:
            worker.start(loading_limit("", timeout))
            with loading:
                if not waiting:
                    return
                number, part = waiting.popleft()
                events = events_of(worker, part)
                for event in events:
                    yield number, event
                    if isinstance(event, Loaded) and not event.large:
                        break
            yield from ((number, event) for event in events)

    checker = Checker(request, among_others)
    return side_by_side([Worker(checker, TUNED | os.environ) for _ in range(jobs)], job)
