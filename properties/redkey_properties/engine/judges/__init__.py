"""One judge for each kind of relation. Nothing else can fail a claim."""

from collections.abc import Iterable
from typing import Any

from redkey_properties.engine.cases import Caller, Describer
from redkey_properties.engine.findings import Finding, passed
from redkey_properties.engine.judges.different import DifferentJudge
from redkey_properties.engine.judges.exact import ExactJudge, require
from redkey_properties.engine.judges.judge import Judge
from redkey_properties.engine.judges.moved import MovedJudge
from redkey_properties.engine.judges.same import SameJudge
from redkey_properties.engine.judges.share import ShareJudge
from redkey_properties.engine.judges.unmoved import UnmovedJudge
from redkey_properties.engine.statistics import ALPHA
from redkey_spec.relations import Different, Exact, Moved, Same, Share, Unmoved

__all__ = ["judged", "judges_for", "require"]


def judges_for(caller: Caller[Any]) -> dict[type, Judge[Any]]:
    return {
        Exact: ExactJudge(caller),
        Same: SameJudge(caller),
        Different: DifferentJudge(caller),
        Unmoved: UnmovedJudge(caller),
        Moved: MovedJudge(caller),
        Share: ShareJudge(caller),
    }


def judged(relations: Iterable[Exact | Share], alpha: float = ALPHA) -> Finding:
    """What would become of these alone. By it a property chooses among readings of a claim."""
    exact, shares = ExactJudge(Describer()), ShareJudge(Describer(), alpha)
    for relation in relations:
        if isinstance(relation, Share):
            shares(None, relation)
        elif failure := exact(None, relation):
            return failure
    return shares.conclude(passed(""))
