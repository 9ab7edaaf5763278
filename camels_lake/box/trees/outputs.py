"""Work out the numbers and scale factors of the outputs at which a run's trees have nodes.

This is done when the trees are opened, so it does not matter in which order products were ingested.
"""

from typing import NamedTuple

import numpy as np

from camels_lake.box.reader import ALL_CATALOGS, FETCHED_CATALOGS, BoxReader
from camels_lake.errors import SourceError
from camels_lake.schema.outputs import (
    OLD_OUTPUTS,
    OLD_VOLUME,
    log_distance,
    matching_output,
    number_outputs,
)
from camels_lake.schema.products import CATALOG_PRODUCTS, PRODUCTS


class TreeOutputs(NamedTuple):
    """The outputs at which a run's trees have nodes, with one entry for each in every array."""

    numbers: np.ndarray  # ascending
    a: np.ndarray  # the scale factor, or NaN if it is unknown
    nominal: np.ndarray  # whether `a` is from the release's table of outputs, not from the run


def contradiction_error(reader: BoxReader, product: str, cause: str) -> SourceError:
    """Return the error for trees that disagree with their run's catalogs, as `cause` says."""
    return SourceError(
        f"The {PRODUCTS[product].plural} of {' '.join(reader.run.key)} contradict its catalogs: "
        f"{cause}. Replace the files that are of another run, and ingest again."
    )


def tree_outputs(
    reader: BoxReader, product: str, labels: np.ndarray, highest_ids: np.ndarray
) -> TreeOutputs:
    """Return the number and scale factor of each output of the trees, checked against catalogs.

    `labels` are the trees' own names for their outputs, and `highest_ids` the greatest ID at each.
    A scale factor comes from the output's catalog if there is one, and otherwise from
    Consistent-Trees or the release's table. Raises a SourceError if the trees contradict the
    catalogs.
    """
    reader.record_dependency(ALL_CATALOGS)
    if reader.supplier:
        reader.record_dependency(FETCHED_CATALOGS)
    catalog_times: dict[int, float] = {}
    for catalog_product in reversed(CATALOG_PRODUCTS):  # so that the first product's times win
        if (rows := reader.run_contents.rows.get(catalog_product)) is not None:
            catalog_times |= zip(rows["snapshot"].tolist(), rows["a"].tolist(), strict=True)
    if product == "consistent_trees":
        fallback, is_nominal = _consistent_trees_outputs(reader, product, catalog_times), False
    else:
        numbers = _sublink_outputs(reader, product, labels.tolist(), highest_ids.tolist())
        listed = reader.run.listed_outputs()
        is_nominal = listed is not None
        fallback = {n: listed.scale_factors[n] if listed else np.nan for n in numbers}
    a = [catalog_times.get(number, fallback_a) for number, fallback_a in fallback.items()]
    nominal = [is_nominal and number not in catalog_times for number in fallback]
    return TreeOutputs(np.array(list(fallback), int), np.array(a, float), np.array(nominal, bool))


def _consistent_trees_outputs(
    reader: BoxReader, product: str, catalog_times: dict[int, float]
) -> dict[int, float]:
    """Return the scale factor of each output of Consistent-Trees, by the output's number.

    `catalog_times` has the same for the run's catalogs. Raises a SourceError if they disagree.
    """
    scales = dict(sorted(reader.table_manifest(product).outputs.items()))
    tolerance = PRODUCTS[product].tolerance

    listed = reader.run.listed_outputs()
    if not listed or listed.rounded:
        # Trees that were ingested before the catalogs have their own numbering of outputs.
        matched = {a: matching_output(a, catalog_times, tolerance) for a in scales.values()}
        if any(matched[a] not in (None, number) for number, a in scales.items()):
            scales = {number: a for a, number in number_outputs(matched).items()}
        if list(scales.values()) != list(matched) or list(scales) != sorted(scales):
            raise contradiction_error(
                reader, product, "they have outputs between those of the catalogs"
            )
    for number, a in scales.items():
        if log_distance(a, catalog_times.get(number, a)) > tolerance:
            cause = f"output {number} is at a = {a:.5f}, not at {catalog_times[number]:.5f}"
            raise contradiction_error(reader, product, cause)
    return scales


def _sublink_outputs(
    reader: BoxReader, product: str, labels: list[int], highest_ids: list[int]
) -> list[int]:
    """Return the release's output number for each of SubLink's `SnapNum` values, in `labels`.

    Raises a SourceError if the trees have an output or a subhalo that the run cannot have.
    """
    subhalo_counts: dict[int, int] = {}
    if (rows := reader.run_contents.rows.get("subfind")) is not None:
        subhalos = rows["rows"][:, PRODUCTS["subfind"].tables.index("Subhalo")]
        subhalo_counts = dict(zip(rows["snapshot"].tolist(), subhalos.tolist(), strict=True))
    volume, numbers, listed = reader.run.volume, labels, reader.run.listed_outputs()
    if (
        labels
        and listed
        and volume == OLD_VOLUME
        and _uses_old_numbering(labels, highest_ids[-1], subhalo_counts)
    ):
        numbers = [OLD_OUTPUTS[label] for label in labels]
    if labels and listed and numbers[-1] >= len(listed.scale_factors):
        raise SourceError(
            f"The {PRODUCTS[product].plural} of {reader.run.name} reach SnapNum {labels[-1]}, but "
            f"{volume} ends at {len(listed.scale_factors) - 1}. Ingest them under another --volume."
        )
    for number, highest_id in zip(numbers, highest_ids, strict=True):
        count = subhalo_counts.get(number)
        if count is not None and highest_id >= count:
            cause = f"they have subhalo {highest_id:,} at output {number}, which has {count:,}"
            raise contradiction_error(reader, product, cause)
    return numbers


def _uses_old_numbering(labels: list[int], highest_id: int, subhalo_counts: dict[int, int]) -> bool:
    """Return whether trees number a run's 34 outputs from 0, rather than stop early among the 91.

    `highest_id` is the greatest ID at their last output. `subhalo_counts` is by output number.
    """
    last, today = len(OLD_OUTPUTS) - 1, OLD_OUTPUTS[-1]
    if labels[-1] != last:
        return False
    if last not in subhalo_counts:  # as in every run of 34 outputs
        return max(subhalo_counts, default=0) > last or labels[0] + len(labels) - 1 == last
    # The trees end at the catalog that their IDs fill best.
    fitting = [number for number in (last, today) if subhalo_counts.get(number, 0) > highest_id]
    return min(fitting, key=subhalo_counts.__getitem__, default=last) == today
