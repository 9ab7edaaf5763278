"""A phase diagram through camels_lake's public interface, from opening the lake to values."""

from clock import compete

import camels_lake as cl


def diagram(lake: str) -> dict:
    box = cl.open_lake(lake, cache=False).sel(run="CV_0", snapshot=90)
    return {"mass": box.apply(cl.stats.phase_diagram).values}


compete(globals())
