"""From the rounds of each turn to tidy tables."""

from typing import Any

import pandas as pd

from redkey_properties.benchmarks.work import Record

_CASE = ["work", "model", "batch", "length"]


def summarise(samples: list[Record]) -> dict[str, list[Record]]:
    """Each sample is one case on one side in one `turn`, with the `seconds` of its rounds."""
    frame = pd.DataFrame(samples).reindex(columns=[*_CASE, "side", "turn", "seconds", "peak_mb"])
    frame = frame.astype({"batch": "Int64", "length": "Int64"})
    rounds = frame.explode("seconds").astype({"seconds": float})
    timings = rounds.groupby([*_CASE, "side"], dropna=False).agg(
        seconds=("seconds", "median"),
        spread=("seconds", lambda times: times.quantile(0.75) - times.quantile(0.25)),
        rounds=("seconds", "size"),
        peak_mb=("peak_mb", "max"),
    )
    timings["spread"] = timings["spread"].where(timings["rounds"] > 1)
    tables = {"benchmarks": _records(timings), "ratios": _records(_ratios(rounds))}
    return {name: records for name, records in tables.items() if records}


def _ratios(rounds: pd.DataFrame) -> pd.DataFrame:
    """The reference over each other side, within each turn: a machine's drift cancels there."""
    memory = rounds.dropna(subset="peak_mb").assign(work="peak memory")
    costs = pd.concat(
        [rounds.assign(cost=rounds["seconds"]), memory.assign(cost=memory["peak_mb"])]
    )
    turns = costs.groupby([*_CASE, "turn", "side"], dropna=False)["cost"].median().reset_index()
    ours = turns["side"] == "reference"
    pairs = turns[ours].merge(turns[~ours], on=[*_CASE, "turn"], suffixes=("", "_other"))
    pairs = pairs.assign(against=pairs["side_other"], ratio=pairs["cost"] / pairs["cost_other"])
    return pairs.groupby([*_CASE, "against"], dropna=False).agg(
        ratio=("ratio", "median"), lowest=("ratio", "min"), highest=("ratio", "max")
    )


def _records(frame: pd.DataFrame) -> list[Record]:
    rows: list[Any] = frame.reset_index().to_dict("records")
    return [{key: None if pd.isna(value) else value for key, value in row.items()} for row in rows]
