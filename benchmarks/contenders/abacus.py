"""abacusutils. Its own steps are called one by one, to get the CAMELS window and bins."""

import numpy as np
from abacusnbody.analysis import power_spectrum as abacus
from clock import CORES, compete
from reading import MATTER, Snapshot


def spectrum(source: str, mesh: int, window: str = "cic", interlaced: bool = False) -> dict:
    snapshot = Snapshot(source)
    positions, masses = snapshot.read(MATTER, {"Coordinates": 3, "Masses": 1})
    masses /= masses.mean(dtype=np.float64)  # it takes the total weight to be the count
    size, fundamental = snapshot.size, 2 * np.pi / snapshot.size
    paste = window.upper()
    sinc = abacus.get_W_compensated(size, mesh, paste, interlaced=True)
    modes = abacus.get_field_fft(
        positions, size, mesh, paste, masses, sinc, True, interlaced, CORES
    )
    del positions, masses
    # Up to Nyquist, past which it counts modes differently. Edges lie just below whole numbers.
    edges = np.sqrt(np.arange(1, mesh // 2 + 1) ** 2 - 0.5) * fundamental
    result = abacus.calc_pk_from_deltak(modes, size, edges, np.array([0.0, 1.0]), nthread=CORES)
    return {"power": result["power"], "modes": result["N_mode"] // 2}


compete(globals())
