from .spectra import power_spectrum as power_spectrum
