"""Times each group in a fresh process: two libraries' thread pools would fight in one."""

from contextlib import closing

from redkey_properties.benchmarks.timed import time_group
from redkey_properties.benchmarks.work import Group, Record
from redkey_properties.processes.worker import Lost, Worker


def measure(group: Group) -> tuple[list[Record], str]:
    """Each benchmark's labels with the `seconds` of all its rounds, and what went wrong."""
    samples, problems = [], []
    with closing(Worker(time_group)) as worker:
        try:
            for message in worker.run(group):
                if isinstance(message, dict):
                    samples.append(message)
                elif isinstance(message, str):
                    problems.append(message)
                elif message.value:
                    problems.append(f"pytest ended with status {message.value}.")
        except Lost as lost:
            problems.append(f"It {lost.how}.")
    return samples, next(iter(problems), "")
