"""Expected beside measured visibility, and what their difference suggests."""

from dataclasses import replace
from itertools import islice

import numpy as np

from redkey_properties.findings import Finding, Stop
from redkey_properties.rig.influence import Listener
from redkey_properties.rig.rig import Rig
from redkey_properties.rig.scenes import Floats, Scene
from redkey_spec import visibility
from redkey_spec.evidence import Grid

_LARGEST = 12  # a picture of more tokens costs too many calls, and can't be read


def explain_leak(rig: Rig, scene: Scene, finding: Finding) -> Finding:
    return finding.plus(*grid(rig, scene), note=_cause_of_leak(rig, scene))


def explain_silence(rig: Rig, scene: Scene, finding: Finding) -> Finding:
    return finding.plus(*grid(rig, scene), note=_cause_of_silence(rig, scene))


def grid(rig: Rig, scene: Scene, field: str = "ids") -> list[Grid]:
    """The picture of the first row in which something is wrong, if the scene is small enough."""
    if max(scene.length, scene.source) > _LARGEST:
        return []
    pictures = (_grid_of_row(rig, scene, field, row) for row in range(scene.rows))
    return list(islice(filter(_has_wrong_cell, pictures), 1))


def _has_wrong_cell(picture: Grid) -> bool:
    cells = zip("".join(picture.expected), "".join(picture.measured), strict=True)
    return any({expected, measured} == {"#", "."} for expected, measured in cells)


def _grid_of_row(rig: Rig, scene: Scene, field: str, row: int) -> Grid:
    inputs = rig.stage(scene)
    listener = Listener(rig, field)
    felt = listener.influence(scene, row) > 0  # [T,keys]
    keys = inputs.source_keep if field == "source" else inputs.keep
    real = inputs.keep[row, :, None] & keys[row]
    must = may = np.ones(felt.shape, bool)
    if field == "ids":
        slots = np.arange(scene.length)
        must = np.stack([listener.must_feel(inputs, key)[row] for key in slots.tolist()], axis=1)
        may = visibility.reads(slots[:, None], slots, causal=rig.causal, prefix=scene.prefix)
        may &= inputs.documents[row, :, None] == inputs.documents[row]
    expected = np.where(real & must, "#", np.where(real & ~may, ".", "?"))
    measured = np.where(real, np.where(felt, "#", "."), "?")
    return Grid(*(["".join(line) for line in cells] for cells in (expected, measured)))


def _wider(rig: Rig, scene: Scene) -> Floats | None:
    """Influence in a row of the same kind that is long enough to show a pattern: [T,T]."""
    length = min(16, rig.model.max_length)
    if scene.length > length or scene.prefix or scene.documents > 1:
        return None
    try:
        wider = replace(scene, length=length)
        real = rig.stage(wider).keep
        row = int(real.sum(axis=1).argmax())
        return np.asarray(Listener(rig).influence(wider, row)[np.ix_(real[row], real[row])])
    except Stop:
        return None


def _cause_of_leak(rig: Rig, scene: Scene) -> str:
    influence = _wider(rig, scene)
    if influence is None or not np.triu(influence, 1).any():
        return ""
    leaks, length = np.triu(influence, 1) > 0, len(influence)
    queries, keys = np.nonzero(leaks)
    if not np.tril(influence, -1).any():
        return "Likely cause: the mask is transposed or inverted; no output reads its past."
    if scene.padding == "none" and not queries.any():
        return "Likely cause: the mask hides the diagonal, so that the first query has no key left."
    if influence[leaks].max() < 1e-2 * np.tril(influence, -1).max() / 4:
        return "The leak is faint. Likely cause: a weak mask constant, or a maximum over time."
    if (farthest := (keys - queries).max()) < length - 1 and leaks.diagonal(1).all():
        return (
            "Likely cause: the mask's diagonal is off by one, or a convolution is centred "
            f"(each output reads up to {farthest} ahead)."
        )
    if leaks.sum() == length * (length - 1) // 2:
        return "Likely cause: no causal mask, or a statistic or softmax taken over time."
    block = int(leaks[0].sum()) + 1
    blocks = np.arange(length) // block
    if np.array_equal(leaks, np.triu(blocks[:, None] == blocks, 1)):
        return f"Likely cause: the mask works on blocks of {block}, and not inside them."
    return ""


def _cause_of_silence(rig: Rig, scene: Scene) -> str:
    influence = _wider(rig, scene) if scene.padding == "none" else None
    if influence is None:
        return ""
    felt = influence > 0
    queries, keys = np.nonzero(felt)
    if not felt.diagonal().all():
        return "Likely cause: the outputs are shifted against the tokens, or a token is dropped."
    if (queries == keys).all():
        return "Likely cause: nothing mixes positions; attention may run over the wrong axis."
    if not rig.causal and (keys <= queries).all():
        return "Likely cause: a causal mask in the encoder."
    chunk = int(felt[:, 0].sum())
    slots = np.arange(len(felt))
    blocks = visibility.same_chunk(slots[:, None], slots, chunk)
    if chunk < len(felt) and np.array_equal(felt, np.tril(blocks) if rig.causal else blocks):
        return f"Attention stays within blocks of {chunk}. If that is meant, declare `chunk=`."
    farthest = abs(keys - queries).max()
    if farthest < len(felt) - 1 and felt.diagonal(-1).all() and not rig.model.window:
        return f"Nothing is felt more than {farthest} away. If that is meant, declare `window=`."
    return ""
