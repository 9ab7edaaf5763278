"""Runs the blocks that `examples.follow` sends, in one namespace and one folder."""

import json
import subprocess
import sys
from pathlib import Path


def _compute_results(names, seen):
    """An example often stops at a lazy result, where a reader would go on to look at it."""
    if xr := sys.modules.get("xarray"):
        for name, result in names.items():
            if isinstance(result, xr.DataArray | xr.Dataset) and id(result) not in seen:
                seen[id(result)] = result
                values = result.compute()
                for array in values.values() if isinstance(values, xr.Dataset) else [values]:
                    assert array.notnull().any(), f"`{name}` has no value in {array.name}"


def _follow(blocks):
    names, seen = {"__name__": "__main__"}, {}
    for page, line, language, code, notes in blocks:
        print(f"{page}:{line}", flush=True)
        if "append to" in notes:
            with Path(notes["append to"]).open("a") as file:
                print(code, file=file)
        elif language == "sh":
            subprocess.run(["bash", "-euo", "pipefail", "-c", code], check=True)
        else:
            exec(compile("\n" * line + code, page, "exec"), names)
            _compute_results(names, seen)


_follow(json.load(sys.stdin))
