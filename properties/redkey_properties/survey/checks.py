"""What the survey tries on one architecture."""

import gc
from dataclasses import replace

from redkey_properties.engine.options import Options
from redkey_properties.engine.runner import SubjectRun
from redkey_properties.survey.architectures import Unreached, ports, subjects
from redkey_spec.errors import UsageError
from redkey_spec.results import Result, Run


def examine(architecture: str, options: Options, as_ports: bool) -> Run:
    """For a worker, which does nothing else."""
    gc.collect()  # or the last architecture's models would be kept for good
    gc.freeze()  # or each collection goes through all of transformers again
    try:
        if as_ports:
            return Run(results=_as_ports(architecture, replace(options, claims=("numerics",))))
        runs = [SubjectRun(subject, options) for subject in subjects(architecture)]
    except Unreached as reason:
        return Run(tables={"unreached": [{"architecture": architecture, "reason": str(reason)}]})
    return Run(results=tuple(result for one in runs for result in one.run()))


def _as_ports(architecture: str, options: Options) -> tuple[Result, ...]:
    """Eager attention is tried after an alarm only, to tell whether the kernel is its cause."""
    default, eager = ports(architecture)
    try:
        results = SubjectRun(default, options).run()
        if any(result.verdict.broken for result in results):
            results += SubjectRun(eager, options).run()
    except UsageError as error:
        raise Unreached(str(error)) from None
    return tuple(results)
