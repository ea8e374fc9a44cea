"""`redkey count`: parameters by part."""

from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from redkey.cli._shared import console
from redkey_spec.configs.config import Config
from redkey_spec.configs.counts import active, count, count_parts, layer, published_gap
from redkey_spec.configs.presets import PRESETS, preset
from redkey_spec.errors import UsageError, suggest

if TYPE_CHECKING:
    from redkey_impl.checkpoints.inventory import Inventory

Row = tuple[str, int, str]  # what, how many, and a remark


def command(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL",
            help="A preset (bert-base, gpt3, t5-11b, ...), a config.json, or a checkpoint's "
            "folder or hub name.",
        ),
    ],
) -> None:
    """Count a model's parameters by part, beside the published figure."""
    from redkey_reports.terminal import show_table

    config, inventory = _find(model)
    rows: list[tuple[object, ...]] = [*_by_part(config)]
    for block in (_as_published(config), _as_stored(inventory) if inventory else []):
        rows += [(), *block] if block else []
    records = [dict(zip(("part", "count", ""), row, strict=False)) for row in rows]
    show_table(records, console(), model)
    if inventory is None and Path(model).expanduser().is_dir():
        print("\nThe folder has no safetensors file, so no stored weights were counted.")


def _find(model: str) -> tuple[Config, "Inventory | None"]:
    from redkey_impl.checkpoints.inventory import read_config
    from redkey_properties.adapters import hub

    path = Path(model).expanduser()
    if model.lower() in PRESETS and not (path / "config.json").exists():
        return preset(model.lower()), None
    if path.suffix.lower() == ".json" and not path.name.endswith(".index.json"):
        return read_config(path), None
    if path.is_dir() and not any(path.glob("*.safetensors*")):
        return read_config(path / "config.json"), None
    try:
        inventory = hub.inventory(model)
    except UsageError as error:
        if path.exists() or "/" in model:
            raise
        raise UsageError(
            f"There is no preset {model!r}. {suggest(model, PRESETS)} {error}"
        ) from None
    return inventory.config, inventory


def _by_part(config: Config) -> list[Row]:
    remarks = {
        f"{stack} layers": f"{depth} x {layer(config, stack):,}"
        for stack, depth in config.stacks.items()
    }
    if config.tied and config.has_lm_head:
        remarks["token table"] = "also the language head's table, counted once"
    rows = [(part, size, remarks.get(part, "")) for part, size in count_parts(config).items()]
    rows.append(("total", count(config), ""))
    if config.experts:
        remark = f"for each token, with {config.chosen_experts} of {config.experts} experts"
        rows.append(("active", active(config), remark))
    return rows


def _as_published(config: Config) -> list[Row]:
    """The preset with this body, if there is one, and what the heads add to its count."""

    def body(config: Config) -> object:
        bare = replace(config, task="embed", pooler=False, labels=())
        return config.family, config.gated, config.heads, count_parts(bare)

    for name, (published, figure) in PRESETS.items():
        if body(published) == body(config):
            more = Counter(count_parts(config))
            more.subtract(count_parts(published))
            return [
                (name, count(published), f"published as {figure} ({published_gap(name):+.2%})"),
                *((f"{'+' if n > 0 else '-'} {part}", abs(n), "") for part, n in more.items() if n),
            ]
    return []


def _as_stored(inventory: "Inventory") -> list[Row]:
    spare = inventory.spare | {
        copy: "copies of tied tensors" for _, *copies in inventory.held.values() for copy in copies
    }
    tensors = [*(tensor for tensor, *_ in inventory.held.values()), *spare]
    return [
        ("parameters", count(inventory.config), ""),
        *(
            (f"+ {kind}", sum(t.size for t in spare if spare[t] == kind), "")
            for kind in dict.fromkeys(spare.values())
        ),
        ("stored", sum(tensor.size for tensor in tensors), f"in {len(tensors):,} tensors"),
    ]
