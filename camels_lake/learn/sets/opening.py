"""Opening a saved training set as the class of its kind.

This is apart from `storage`, which the base class imports, because it needs every subclass.
"""

import os
import zipfile
from pathlib import Path
from typing import Any

import msgspec

from camels_lake.errors import SourceError
from camels_lake.learn.sets.graphs import GraphsSet
from camels_lake.learn.sets.maps import MapsSet
from camels_lake.learn.sets.profiles import ProfilesSet
from camels_lake.learn.sets.spectra import SpectraSet
from camels_lake.learn.sets.split import check_no_leakage
from camels_lake.learn.sets.storage import read_set

_CLASSES: dict[str, Any] = {cls.kind: cls for cls in (SpectraSet, MapsSet, GraphsSet, ProfilesSet)}
_READ_ERRORS = OSError, EOFError, ValueError, KeyError, zipfile.BadZipFile, msgspec.MsgspecError


def open_set(folder: str | os.PathLike[str]) -> Any:
    """Open a training set that `cl.learn.TrainingSet.save` wrote.

    This reads the folder's two files, and unpickles nothing. A set of maps opens its lake when it
    first reads pixels; if that lake has moved, call `cl.learn.MapsSet.reading_from`.

    Parameters
    ----------
    folder
        The folder that the set was saved in.

    Returns
    -------
    SpectraSet, MapsSet, GraphsSet or ProfilesSet
        The set, with the labels, split, normalisation and recipe that it was saved with.

    Raises
    ------
    SourceError
        If a file is missing or damaged, or has a format that this version cannot read.

    Examples
    --------
    >>> sobol = cl.open_lake("demo/lake").sel(set="SB35", z=0)
    >>> cl.learn.spectra_set(sobol).save("saved-spectra")
    >>> cl.learn.open_set("saved-spectra").kind
    'spectra'
    """
    path = Path(folder)
    try:
        header, groups = read_set(path)
        check_no_leakage(groups["columns"])
        set_class = _CLASSES[header.kind]
        return set_class(header.labels, header.split, header.recipe, header.source, **groups)
    except _READ_ERRORS as error:
        raise SourceError(
            f"{path} is not a whole training set ({error}). Save it again."
        ) from error
