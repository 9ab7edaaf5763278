"""The parameters that the statistics of the Lyman-alpha forest share."""

SPECTRA = """
pixels
    The number of equal pixels of each spectrum, which spans the box. The default makes them 1 km/s
    wide in 25 Mpc/h at z = 0.
mean_flux
    If given, all optical depths of a box are multiplied by the one factor that gives its rays this
    mean flux, between 0 and 1. Results are NaN if no factor does.
star_forming
    How to treat star-forming cells. "neutral" gives them the atomic hydrogen of ``HIMass`` at 1e4
    K, "excluded" gives them none, and "stored" uses their stored neutral share and temperature.
like_fake_spectra
    Whether to integrate as fake_spectra 2.3.1 does for Arepo, to compare with spectra that it made.
    The default kernel is then "top_hat", and optical depths are 13% too low.
"""
