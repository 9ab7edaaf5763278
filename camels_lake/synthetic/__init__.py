"""Write a synthetic archive in the release's own layout and formats, from one seeded model.

The model is plausible, but it is not a simulation: use it for demos, tests and benchmarks, never
for science.
"""

from camels_lake.synthetic.archive import write_archive
from camels_lake.synthetic.parameters import run_parameters
from camels_lake.synthetic.release import write_release

__all__ = ["run_parameters", "write_archive", "write_release"]
