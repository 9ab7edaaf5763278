"""TODO."""

from camels_lake.schema.parameters import PARAMETERS
from camels_lake.schema.suites import RELEASE, fiducial_names, is_nbody, nbody_name, parse_variation


def twin_candidates(run: str, set_name: str, fiducials: list[str]) -> list[str]:
    """The N-body runs that can serve as the twin of `run`, best first."""
    if set_name in RELEASE.shared_twins:
        return [RELEASE.shared_twins[set_name], run]
    varied = parse_variation(run)
    if varied is None:
        return [run]
    number, step = varied
    cosmological = [n for n, p in enumerate(PARAMETERS.values(), 1) if p.cosmological]
    return [run] if step != 0 and number in cosmological else [*fiducials, run]


_Key = tuple[str, str, str]  # suite, volume and name


def pair_twins(sets: dict[_Key, str]) -> dict[_Key, list[_Key]]:
    """Given each run's set, those of the runs that can serve as a hydro run's twin, best first."""
    fiducials = fiducial_names({name for suite, _, name in sets if is_nbody(suite)})
    return {
        (suite, volume, name): [
            key
            for twin in twin_candidates(name, set_name, fiducials)
            if (key := (nbody_name(suite), volume, twin)) in sets
        ]
        for (suite, volume, name), set_name in sets.items()
        if not is_nbody(suite)
    }
