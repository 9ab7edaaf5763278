"""A snapshot in SWIFT's format, from its file to a power spectrum."""

from collections.abc import Iterator
from pathlib import Path

import h5py
import numpy as np

from benchmarks.arena import Arena
from benchmarks.report import Row, Run
from benchmarks.spectra import PEERS_ROUNDING, either_side

_CHUNK_ROWS = 1 << 20  # SWIFT's
_FILTERS = {"shuffle": True, "compression": "gzip", "compression_opts": 4, "fletcher32": True}
_TYPE_NAMES = "Gas", "DM", "DMBackground", "Sink", "Stars", "BH", "Neutrino"
_CGS = {
    "length in cgs (U_L)": 3.08567758e24,
    "mass in cgs (U_M)": 1.98841e43,
    "time in cgs (U_t)": 3.08567758e19,
    "current in cgs (U_I)": 1.0,
    "temperature in cgs (U_T)": 1.0,
}


def _add_field(group: h5py.Group, name: str, values: np.ndarray, length: int, mass: int) -> None:
    """With these powers of length and mass, and SWIFT's chunks and lossless filters."""
    chunks = min(len(values), _CHUNK_ROWS), *values.shape[1:]
    attrs = group.create_dataset(name, data=values, chunks=chunks, **_FILTERS).attrs
    powers = {"U_L": length, "U_M": mass, "U_t": 0, "U_I": 0, "U_T": 0, "a-scale": length}
    attrs.update({f"{unit} exponent": np.float32([power]) for unit, power in powers.items()})
    attrs["Description"] = np.bytes_(name)


def _add_metadata(file: h5py.File, header: dict, counts: np.ndarray) -> None:
    """What swiftsimio needs to open a file, from a header of Gadget's."""
    h, matter, baryons = (header[name] for name in ("HubbleParam", "Omega0", "OmegaBaryon"))
    time = {"Scale-factor": [header["Time"]], "Redshift": [header["Redshift"]]}
    groups = {
        "Header": {
            **time,
            "Code": np.bytes_("SWIFT"),
            "OutputType": np.bytes_("FullVolume"),
            "Time": [0.014],
            "Dimension": [3],
            "BoxSize": [header["BoxSize"] / 1000 / h] * 3,
            "NumFilesPerSnapshot": [1],
            "NumPartTypes": [len(counts)],
            "NumPart_ThisFile": counts,
            "NumPart_Total": counts,
            "NumPart_Total_HighWord": 0 * counts,
            "CanHaveTypes": np.sign(counts),
            "MassTable": 0.0 * counts,
        },
        "Cosmology": {
            **time,
            "h": [h],
            "H0 [internal units]": [100 * h],
            "Omega_m": [matter],
            "Omega_b": [baryons],
            "Omega_cdm": [matter - baryons],
            "Omega_lambda": [1 - matter],
            "Omega_r": [0.0],
            "w_0": [-1.0],
            "w_a": [0.0],
        },
        "Units": {f"Unit {name}": [value] for name, value in _CGS.items()},
    }
    for name, attrs in groups.items():
        file.create_group(name).attrs.update(attrs)
    file["Header/PartTypeNames"] = np.array(_TYPE_NAMES, "S")


def _rewrite(pieces: list[Path], path: Path) -> None:
    """Join the positions and masses of a snapshot's pieces into one file in SWIFT's format."""
    sources = [h5py.File(piece) for piece in pieces]
    header = dict(sources[0]["Header"].attrs)
    counts, h = np.append(header["NumPart_Total"], 0).astype(np.int64), header["HubbleParam"]
    with h5py.File(path, "w") as file:
        _add_metadata(file, header, counts)
        for kind in np.flatnonzero(counts):
            name = f"PartType{kind}"
            parts, group = [old[name] for old in sources if name in old], file.create_group(name)
            positions = np.concatenate([part["Coordinates"] for part in parts], dtype=float)
            _add_field(group, "Coordinates", positions / 1000 / h, 1, 0)
            if "Masses" in parts[0]:
                masses = np.concatenate([part["Masses"] for part in parts])
            else:
                masses = np.full(counts[kind], header["MassTable"][kind])
            field = "DynamicalMasses" if _TYPE_NAMES[kind] == "BH" else "Masses"
            _add_field(group, field, (masses / h).astype(np.float32), 0, 1)
    for source in sources:
        source.close()


def _snapshot(arena: Arena) -> Path:
    """The arena's first box in SWIFT's format, in a release of its own."""
    root = arena.work / f"swift-{arena.shape.name}"
    pieces = sorted(arena.snapshots[0].glob("*.hdf5"))
    path = root / f"Sims/Swift-EAGLE/L{arena.shape.size:.0f}n{arena.particles}/CV/CV_0"
    path /= f"snapshot_{arena.shape.snapshots[0]:03d}.hdf5"
    if not (root / "ready").exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        _rewrite(pieces, path)
        (root / "ready").touch()
    return path


def with_ingestion(arena: Arena) -> Iterator[Row]:
    """swiftsimio and Pylians cannot share an environment, so their times are added."""
    path, mesh = _snapshot(arena), 2 * arena.particles
    handover = arena.work / "swift-particles.npz"
    ours = arena.run("ours", "first_spectrum", source=path.parent, mesh=mesh)
    reading = arena.run("swift_reader", "matter", source=path.parent, save_as=handover, repeats=2)
    spectrum = arena.run("pylians", "spectrum_in_memory", particles=handover, mesh=mesh, repeats=2)
    handover.unlink()
    seconds, memory = reading.seconds + spectrum.seconds, max(reading.memory, spectrum.memory)
    peer = Run(seconds, memory, spectrum.answer)
    agreement = either_side(ours, peer, mesh, PEERS_ROUNDING)
    yield Row("Ingesting SWIFT's masses, then P(k)", ours, "swiftsimio, Pylians", peer, agreement)
