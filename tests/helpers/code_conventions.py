"""One physical state of gas and stars, written with plain h5py in each code's conventions."""

import h5py
import numpy as np

from tests.helpers.handmade_snapshots import A, H, write_snapshot

ROWS = 600
SIDE = 25 / H  # comoving Mpc
HELIUM = 0.0789  # atoms for each hydrogen atom
PROTON_OVER_BOLTZMANN = 1.67262178e-24 / 1.38065e-16


def _physical_state():
    """Return random gas in physical Msun, Mpc, km/s, K, G and Msun/yr; positions are comoving."""
    rng = np.random.default_rng(16)
    neutral, helium = rng.uniform(0, 1, ROWS), rng.dirichlet([1, 1, 1], ROWS).T
    electrons = 1 - neutral + HELIUM * (helium[1] + 2 * helium[2])
    energy = 10 ** rng.uniform(2, 5, ROWS)
    weight = (1 + 4 * HELIUM) / (1 + HELIUM + electrons)
    return {
        "position": rng.uniform(0, SIDE, (ROWS, 3)),
        "velocity": rng.normal(0, 300, (ROWS, 3)),
        "mass": rng.uniform(1e7, 2e7, ROWS),
        "density": 10 ** rng.uniform(10, 15, ROWS),
        "energy": energy,
        "kelvin": 2 / 3 * 1e10 * energy * weight * PROTON_OVER_BOLTZMANN,
        "neutral": neutral,
        "helium": helium,
        "electrons": electrons,
        "rate": np.where(rng.uniform(size=ROWS) < 0.1, rng.uniform(0.1, 2, ROWS), 0),
        "field": rng.normal(0, 1e-6, (ROWS, 3)),
        "birth": rng.uniform(0.1, A, ROWS),
        **{name: rng.uniform(1e-3, 2e-2, ROWS) for name in ("Z", "O", "Mg", "Fe")},
    }


GAS = _physical_state()


def _metals(elements):
    """Return the mass fractions of these elements as columns, with 0.5 for any that GAS lacks."""
    return np.column_stack([GAS.get(name, np.full(ROWS, 0.5)) for name in elements.split()])


def _gadget_basics():
    """Return the fields of all types, and those of all gas, in Gadget's units."""
    common = {
        "Coordinates": GAS["position"] * H * 1000,
        "Velocities": GAS["velocity"] / A**0.5,
        "Masses": GAS["mass"] * H / 1e10,
    }
    return common, common | {
        "Density": GAS["density"] * A**3 / H**2 / 1e19,
        "InternalEnergy": GAS["energy"],
        "ElectronAbundance": GAS["electrons"],
        "NeutralHydrogenAbundance": GAS["neutral"],
        "StarFormationRate": GAS["rate"],
    }


def arepo(metals="H He C N O Ne Mg Si Fe other"):
    """Return the gas and stars as IllustrisTNG stores them."""
    common, gas = _gadget_basics()
    gas |= {"GFM_Metallicity": GAS["Z"], "GFM_Metals": _metals(metals)}
    gas["MagneticField"] = GAS["field"] * A**2 / H / 2.6019e-6
    return {"PartType0": gas, "PartType4": common | {"GFM_StellarFormationTime": GAS["birth"]}}


def astrid():
    """Return the gas and stars as Astrid stores them, with nine elements."""
    return arepo("H He C N O Ne Mg Si Fe")


def simba():
    """Return the gas and stars as SIMBA stores them: three in four have abundances by mass."""
    common, gas = _gadget_basics()
    by_mass = np.arange(ROWS) % 4 > 0
    hydrogen, helium = np.where(by_mass, 0.76, 1), np.where(by_mass, 0.24, HELIUM)
    gas |= {
        "Metallicity": _metals("Z He C N O Ne Mg Si S Ca Fe"),
        "MagneticField": GAS["field"],
        "ElectronAbundance": hydrogen * GAS["electrons"],
        "NeutralHydrogenAbundance": hydrogen * GAS["neutral"],
        "GrackleHI": hydrogen * GAS["neutral"],
        "GrackleHII": hydrogen * (1 - GAS["neutral"]),
    }
    gas |= {f"GrackleHe{'I' * (n + 1)}": helium * share for n, share in enumerate(GAS["helium"])}
    return {"PartType0": gas, "PartType4": common | {"StellarFormationTime": GAS["birth"]}}


def ramses():
    """Return the gas and stars as the CAMELS library converts those of Ramses."""
    common, gas = _gadget_basics()
    own = {"Velocities": GAS["velocity"], "Metallicity": GAS["Z"], "AMR_level": np.full(ROWS, 9)}
    del gas["StarFormationRate"]
    return {"PartType0": gas | own | {"Temperature": GAS["kelvin"]}, "PartType4": common | own}


def swift():
    """Return the gas and stars as SWIFT stores them, in Mpc, 1e10 Msun and km/s without h."""
    common = {
        "Coordinates": GAS["position"],
        "Velocities": GAS["velocity"],
        "Masses": GAS["mass"] / 1e10,
    }
    years = 3.08567758e19 / 3.15576e7  # the unit of time
    gas = common | {
        "Densities": GAS["density"] * A**3 / 1e10,
        "InternalEnergies": GAS["energy"] * A**2,
        "Pressures": 2 / 3 * GAS["density"] * GAS["energy"] * A**5 / 1e10,
        "Temperatures": GAS["kelvin"],
        "StarFormationRates": np.where(GAS["rate"], GAS["rate"] * years / 1e10, -GAS["birth"]),
        "SmoothedMetalMassFractions": GAS["Z"],
        "SmoothedElementMassFractions": _metals("H He C N O Ne Mg Si Fe"),
    }
    return {"PartType0": gas, "PartType4": common | {"BirthScaleFactors": GAS["birth"]}}


def write_swift(folder, data=None, storage=None):
    """Write a snapshot with SWIFT's header and links. The arguments are `write_snapshot`'s."""
    [path] = write_snapshot(folder, data or swift(), storage=storage)
    with h5py.File(path, "r+") as file:
        header = file["Header"].attrs
        counts = np.append(header["NumPart_Total"], 0)
        header.clear()
        header.update({"Scale-factor": [A], "Redshift": [1 / A - 1], "Time": [0.006]})
        header.update(BoxSize=[SIDE] * 3, NumPart_Total=counts, NumPart_ThisFile=counts)
        header.update(MassTable=np.zeros(7), NumFilesPerSnapshot=[1], Code=np.bytes_("SWIFT"))
        cosmology = {"h": [H], "Omega_m": [0.3], "Omega_b": [0.049], "Omega_lambda": [0.7]}
        file.create_group("Cosmology").attrs.update(cosmology)
        units = file.create_group("Units").attrs
        units["Unit length in cgs (U_L)"] = [3.08567758e24]
        units["Unit mass in cgs (U_M)"] = [1.98841e43]
        units["Unit time in cgs (U_t)"] = [3.08567758e19]
        file["GasParticles"] = h5py.SoftLink("/PartType0")
    return path


def _gadget_writer(particles):
    """Return a function that writes the result of `particles()` under Gadget's header."""
    return lambda folder: write_snapshot(folder, particles())


# For each code, a function that writes the snapshot into a run's folder.
WRITERS = {code.__name__: _gadget_writer(code) for code in (arepo, astrid, simba, ramses)}
WRITERS["swift"] = write_swift
