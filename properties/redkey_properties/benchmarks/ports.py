"""How long a tiny port waits for its verdicts and its diagnosis."""

from collections.abc import Iterator

from redkey_properties.benchmarks.work import Benchmark, time_to_verdict
from redkey_properties.selftest.catalogue import ports


def diagnoses() -> Iterator[Benchmark]:
    # An unexplained fault is the worst case: every single cause and pair is tried, in vain.
    yield time_to_verdict(ports.port_with_tanh_gelu(), "tiny bert port, named", "reference")
    yield time_to_verdict(ports.port_with_capped_scores(), "tiny t5 port, unexplained", "reference")
