"""The numbers and times of the outputs that a run's trees have nodes at.

They are settled when trees are opened, so the order in which products were ingested is immaterial.
"""

from typing import NamedTuple

import numpy as np

from camels_lake.box.reader import ALL_CATALOGS, BoxReader
from camels_lake.errors import SourceError
from camels_lake.schema.outputs import SCALE_FACTORS, log_distance, matching_output, number_outputs
from camels_lake.schema.products import CATALOG_PRODUCTS, PRODUCTS
from camels_lake.schema.suites import is_release_volume
from camels_lake.schema.trees import OLD_NUMBERING


class TreeOutputs(NamedTuple):
    numbers: np.ndarray  # ascending
    a: np.ndarray  # NaN where nothing tells
    nominal: np.ndarray  # whether it is from the release's table rather than from the run


def contradiction_error(stored: BoxReader, product: str, cause: str) -> SourceError:
    return SourceError(
        f"The {PRODUCTS[product].plural} of {' '.join(stored.run.key)} contradict its catalogs: "
        f"{cause}. Replace the files that are of another run, and ingest again."
    )


def tree_outputs(
    stored: BoxReader, product: str, labels: np.ndarray, highest_ids: np.ndarray
) -> TreeOutputs:
    stored.record_dependency(ALL_CATALOGS)
    times: dict[int, float] = {}
    for rows in (
        stored.run_contents.rows[p]
        for p in reversed(CATALOG_PRODUCTS)
        if p in stored.run_contents.rows
    ):
        times |= zip(rows["snapshot"].tolist(), rows["a"].tolist(), strict=True)
    if product == "consistent_trees":
        fallback, is_nominal = _by_scale(stored, product, times), False
    else:
        numbers = _by_number(stored, product, labels.tolist(), highest_ids.tolist())
        is_nominal = is_release_volume(stored.run.volume)
        fallback = {n: SCALE_FACTORS[n] if is_nominal else np.nan for n in numbers}
    a = [times.get(number, own) for number, own in fallback.items()]
    nominal = [is_nominal and number not in times for number in fallback]
    return TreeOutputs(np.array(list(fallback), int), np.array(a, float), np.array(nominal, bool))


def _by_scale(stored: BoxReader, product: str, times: dict[int, float]) -> dict[int, float]:
    scales = dict(sorted(stored.table_manifest(product).outputs.items()))
    tolerance = PRODUCTS[product].tolerance

    def clashes() -> list[int]:
        return [n for n, a in scales.items() if log_distance(a, times.get(n, a)) > tolerance]

    if not is_release_volume(stored.run.volume):
        # Trees that came before the catalogs counted their own outputs.
        matched = {a: matching_output(a, times, tolerance) for a in scales.values()}
        if any(matched[a] not in (None, number) for number, a in scales.items()):
            scales = {number: a for a, number in number_outputs(matched).items()}
        if list(scales.values()) != list(matched) or list(scales) != sorted(scales):
            raise contradiction_error(
                stored, product, "they have outputs between those of the catalogs"
            )
    for number in clashes():
        cause = f"output {number} is at a = {scales[number]:.5f}, not at {times[number]:.5f}"
        raise contradiction_error(stored, product, cause)
    return scales


def _by_number(stored: BoxReader, product: str, labels: list[int], highest: list[int]) -> list[int]:
    lengths: dict[int, int] = {}
    if (rows := stored.run_contents.rows.get("subfind")) is not None:
        subhalos = rows["rows"][:, PRODUCTS["subfind"].tables.index("Subhalo")]
        lengths = dict(zip(rows["snapshot"].tolist(), subhalos.tolist(), strict=True))
    volume, numbers = stored.run.volume, labels
    if labels and volume == OLD_NUMBERING.volume and _count_to_33(labels, highest[-1], lengths):
        numbers = [OLD_NUMBERING.outputs[label] for label in labels]
    if labels and is_release_volume(volume) and numbers[-1] >= len(SCALE_FACTORS):
        raise SourceError(
            f"The {PRODUCTS[product].plural} of {stored.run.name} reach SnapNum {labels[-1]}, but "
            f"{volume} ends at {len(SCALE_FACTORS) - 1}. Ingest them under another --volume."
        )
    for number, most in zip(numbers, highest, strict=True):
        if most >= lengths.get(number, most + 1):
            cause = f"they have subhalo {most:,} at output {number}, which has {lengths[number]:,}"
            raise contradiction_error(stored, product, cause)
    return numbers


def _count_to_33(labels: list[int], highest_id: int, lengths: dict[int, int]) -> bool:
    """Whether trees number 34 outputs from 0, rather than stop early among the 91."""
    last, today = len(OLD_NUMBERING.outputs) - 1, OLD_NUMBERING.outputs[-1]
    if labels[-1] != last:
        return False
    if last not in lengths:  # as in every run of 34 outputs
        return max(lengths, default=0) > last or labels[0] + len(labels) - 1 == last
    # The trees end at the catalog that their IDs fill best.
    fitting = [number for number in (last, today) if lengths.get(number, 0) > highest_id]
    return min(fitting, key=lengths.__getitem__, default=last) == today
