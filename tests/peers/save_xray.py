"""Saves `xray.npz`: the emissivities, in erg/s/cm^3, of yt 4.4.4 and of pyXSIM 4.5.0.

Run `python -m tests.peers.save_xray` from the project's folder, with both, and unyt below 3.1.
"""

import tempfile
from pathlib import Path

import numpy as np
import pyxsim
import yt

from tests.helpers import emissivity_files as given


def cells():
    """Return a dataset of 2 x 2 x 2 cells of 1 cm^3."""
    hydrogen = given.HYDROGEN_DENSITY
    fields = {
        "density": (hydrogen * 1.6726e-24 / 0.76, "g/cm**3"),
        "temperature": (given.KELVIN, "K"),
        "metal_fraction": (given.METALLICITY, ""),
        "H_nuclei_density": (hydrogen, "cm**-3"),
        "El_number_density": (hydrogen * given.ELECTRONS, "cm**-3"),
        "measure": (hydrogen**2 * given.ELECTRONS, "cm**-3"),
    }
    data = {("gas", name): (v.reshape(2, 2, 2), unit) for name, (v, unit) in fields.items()}
    return yt.load_uniform_grid(data, (2, 2, 2), length_unit=(2, "cm"))


def main():
    """Write the tables, and save what each code makes of them."""
    answers, metals = {}, ("gas", "metal_fraction")
    with tempfile.TemporaryDirectory() as folder:
        for model in ("apec", "cloudy"):
            given.write_yt_table(Path(folder), model)
            dataset, table = cells(), {"table_type": model, "data_dir": folder}
            names = yt.add_xray_emissivity_field(dataset, *given.BAND, metallicity=metals, **table)
            answers[model] = dataset.all_data()[names[0]].to_value("erg/s/cm**3")
        given.write_atomdb_pair(Path(folder))
        options = {"model_root": folder, "model_vers": "3.0.9", "h_fraction": 0.76}
        options |= {"emission_measure_field": ("gas", "measure"), "thermal_broad": False}
        source = pyxsim.CIESourceModel("apec", 0.1, 4, 78_000, metals, **options)
        names = source.make_source_fields(dataset := cells(), *given.BAND)
        answers["pyxsim"] = dataset.all_data()[names[0]].to_value("erg/s/cm**3")
    np.savez(Path(__file__).with_name("xray.npz"), **answers)


if __name__ == "__main__":
    main()
