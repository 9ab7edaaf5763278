"""The parameters of `cl.stats.suppression` and `Lake.suppression`."""

OPTIONS = """\
species
    What is compared with the twin's matter: the run's "matter", or only its "dm", which shows how
    baryons rearrange the dark matter.
mesh
    The number of mesh nodes along each side of the box. The default is twice the number of
    particles per side.
window
    How a particle is assigned to the mesh: "ngp", "cic", "tsc" or "pcs".
interlaced
    Whether to average with a second, shifted mesh, which cancels most aliasing.
remove_shot_noise
    Whether to subtract its own shot noise from each spectrum before they are divided.
redshift_space
    Whether to move particles along z by v_z / (a H), as a distant observer would infer.
device
    Where to compute: "auto", "cpu" or "gpu", as for a power spectrum.
published
    Whether to divide the release's own spectra instead, which needs no particles. Options that
    those files cannot honour are then refused.
"""
