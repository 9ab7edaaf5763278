"""Progress bars for lazy results, whichever call computes them."""


def track(layer_name: str, describe: str) -> None:
    """Show a bar whenever tasks of this graph layer are computed."""
