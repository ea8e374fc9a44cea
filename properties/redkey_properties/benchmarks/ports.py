"""How long a tiny port waits for its verdicts and its diagnosis."""

from collections.abc import Iterator

from redkey_properties.benchmarks.cases import Case
from redkey_properties.engine.options import Options
from redkey_properties.engine.runner import SubjectRun
from redkey_properties.selftest.catalogue import ports


def port_cases() -> Iterator[Case]:
    # An unexplained fault is the worst case: every single cause and pair is tried, in vain.
    for name, build in (
        ("tiny bert port, named", ports.port_with_tanh_gelu),
        ("tiny t5 port, unexplained", ports.port_with_capped_scores),
    ):
        run = SubjectRun(build(), Options()).run
        yield Case("time to a verdict", name, "reference", run, warm=False)
