"""Synthetic tables of X-ray emissivity in the formats of yt and AtomDB, and gas to try them on.

`tests/peers/save_xray.py` gives the same files and gas to yt and pyXSIM, so this imports nothing of
the package.
"""

import h5py
import numpy as np

KELVIN_PER_KEV = 1.16045e7
BAND = 0.53, 2.1  # keV, which cuts through bins of the tables
ATOMDB_KEV = np.geomspace(0.05, 50, 13)

# The state of each cell. The temperatures are nodes of AtomDB's table, and lie between yt's.
KELVIN = ATOMDB_KEV[2:10] * KELVIN_PER_KEV
HYDROGEN_DENSITY = np.geomspace(3e-2, 2e-6, 8)  # cm^-3
ELECTRONS = np.linspace(1.05, 1.16, 8)  # for each hydrogen atom
METALLICITY = np.array([0.02, 0, 0.004, 0.03, 0.001, 0.01, 0.002, 0.007])


def write_yt_table(folder, model, brightness=1.0):
    """Write a table of the model "apec" or "cloudy" under yt's name for it, and return its path."""
    log_kelvin, log_density = np.linspace(5, 9, 41), np.linspace(-7, 1, 9)
    edges = np.geomspace(0.1, 100, 61)
    kev, middles = 10 ** log_kelvin[:, None] / KELVIN_PER_KEV, np.sqrt(edges[1:] * edges[:-1])
    primordial = brightness * 1e-23 * np.exp(-middles / kev) / kev**0.5
    metals = primordial * (1 + 30 * np.exp(-(np.log(middles / kev) ** 2)) / (1 + kev**2))
    version = {"apec": 3, "cloudy": 2}[model]
    with h5py.File(path := folder / f"{model}_emissivity_v{version}.h5", "w") as file:
        if model == "cloudy":
            file["log_nH"] = log_density
            photoionised = 1 + 1e-4 / 10 ** log_density[:, None, None]
            primordial, metals = primordial * photoionised**0.1, metals * photoionised**0.4
        file.attrs["version"] = version
        file["log_T"], file["E"] = log_kelvin, edges
        file["emissivity_primordial"], file["emissivity_metals"] = primordial, metals
    return path


def write_atomdb_pair(folder):
    """Write the continua and the lines in AtomDB's format, and return the two paths."""
    from astropy.io import fits

    def table(**columns):
        arrays = [np.asarray(values) for values in columns.values()]
        dtype = [(name, a.dtype, a.shape[1:]) for name, a in zip(columns, arrays, strict=True)]
        return fits.BinTableHDU(np.rec.fromarrays(arrays, dtype))

    elements, rng = np.array([1, 2, 8, 11, 26], "i4"), np.random.default_rng(5)
    counts, nodes = np.array([40, 35, 50, 20, 45], "i4"), np.zeros((5, 50), "f4")
    for row, count in enumerate(counts):
        nodes[row, :count] = np.geomspace(0.01, 100, count)
    files = {
        part: [fits.PrimaryHDU(), table(kT=ATOMDB_KEV.astype("f4"))] for part in ("coco", "line")
    }
    for kev in ATOMDB_KEV:
        photons = 1e-16 * rng.uniform(1, 5, (5, 1)) * np.exp(-nodes / kev) / (nodes + 0.1)
        continua = {"Z": elements, "rmJ": 0 * elements, "N_Cont": counts, "E_Cont": nodes}
        continua |= {"Continuum": photons, "N_Pseudo": counts, "E_Pseudo": nodes}
        files["coco"].append(table(**continua, Pseudo=photons * (elements[:, None] > 2) / 3))
        lines = {"Lambda": rng.uniform(2, 40, 30), "Epsilon": rng.uniform(0, 3e-16, 30)}
        files["line"].append(table(**lines, Element=rng.choice(elements, 30)))
    paths = [folder / f"apec_v3.0.9_{part}.fits" for part in files]
    for path, tables in zip(paths, files.values(), strict=True):
        fits.HDUList(tables).writeto(path)
    return paths
