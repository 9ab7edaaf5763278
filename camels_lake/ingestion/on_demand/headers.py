"""Reading the header of one box's product in a source, with as few requests as can be."""

from functools import partial

from camels_lake.ingestion.on_demand.fetching import request_for
from camels_lake.ingestion.on_demand.offer import Offer
from camels_lake.ingestion.planning.candidates import find_candidates, output_from_name
from camels_lake.ingestion.planning.scan import scan_run
from camels_lake.schema.products import SNAPSHOT
from camels_lake.sources.files import FileSet, SourceFolder
from camels_lake.sources.readers import READERS
from camels_lake.store.log import ProductKey


def dated_files(offer: Offer, key: ProductKey) -> tuple[FileSet, float] | None:
    """Return the source's files of a product and their scale factor, or None if it has none.

    Of files that have the release's names, only the first piece is opened. Files that cannot be
    used raise `SourceError`.
    """
    run, product, snapshot = key
    if not offer.may_have(*key) or not (source := offer.source_run(run, product)):
        return None
    request, listed = request_for(offer, key, frozenset()), source.outputs
    if listed and product in (SNAPSHOT, "subfind"):
        list_folder = partial(SourceFolder.listed, request.filesystem)
        for files in find_candidates(source, product, request, list_folder)[0]:
            if output_from_name(files, listed) == snapshot:
                a = READERS[product].probe(files).a
                if listed.number_at(a) == snapshot:
                    return files, a
    scan = scan_run(source, offer.contents(run), request, offer.storage)[0][product]
    for item in scan.unusable:
        raise item.error
    found = scan.usable.get(snapshot)
    return (found.files, found.a) if found else None


def scale_factor_in_source(offer: Offer, key: ProductKey) -> float | None:
    """Return the scale factor of a source's product, or None if it has none.

    The lake remembers what a web server said, since the product itself may never be fetched.
    """
    run, product, snapshot = key

    def read() -> float | None:
        """Read the header."""
        found = dated_files(offer, key)
        return found[1] if found else None

    if not (offer.request.filesystem.is_remote and offer.may_have(*key)):
        return read()
    name = f"times/{'-'.join(run)}-{product}-{snapshot}"
    return offer.remembered.get(name, float | None, read)  # type: ignore[arg-type]
