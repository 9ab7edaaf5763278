"""The rows of the table, and whether the contenders gave the same answers."""

from typing import NamedTuple

import numpy as np

from camels_lake.errors import byte_size

HEADING = "Feature", "Case", "camels_lake", "Peer", "Its time", "Ours is", "Memory", "Agreement"
DISAGREEMENTS: list[str] = []


class Run(NamedTuple):
    seconds: float
    memory: int
    answer: dict[str, np.ndarray]
    with_imports: float = 0  # the seconds of a command's whole process


class Row(NamedTuple):
    feature: str
    ours: Run
    peer_name: str = ""
    peer: Run | None = None
    agreement: str = ""
    data: str | None = None  # where that is not the arena's shape

    def cells(self, case: str) -> list[str]:
        ours, peer = self.ours, self.peer
        versus = [_time(peer), _ratio(ours, peer)] if peer else ["", ""]
        memory = " / ".join(byte_size(run.memory) for run in (ours, peer) if run)
        return [self.feature, case, _time(ours), self.peer_name, *versus, memory, self.agreement]


def _time(run: Run) -> str:
    whole = f" ({_duration(run.with_imports)} with imports)" if run.with_imports else ""
    return _duration(run.seconds) + whole


def _duration(seconds: float) -> str:
    return f"{1000 * seconds:.0f} ms" if seconds < 0.1 else f"{seconds:#.3g}".rstrip(".") + " s"


def _ratio(ours: Run, peer: Run) -> str:
    def times(ratio: float) -> str:
        return f"{ratio:.{int(ratio < 9.95)}f}x"

    whole = f" ({times(peer.with_imports / ours.with_imports)})" if ours.with_imports else ""
    return times(peer.seconds / ours.seconds) + whole


def agreed(error: float, limit: float, what: str) -> str:
    """A timing means nothing if the answers differ, so that is flagged and fails the command."""
    if error <= limit:
        return f"{what} {error:.0e}" if error else "equal"
    DISAGREEMENTS.append(what)
    return f"DIFFERENT: {what} {error:.1e}, more than {limit:.0e}"


def alike(ours: Run, peer: Run, limit: float = 0) -> str:
    """Of all the peer's arrays, by the worst relative difference. NaN must match NaN."""
    errors = [0.0]
    for name, values in peer.answer.items():
        found, expected = (
            np.nan_to_num(np.squeeze(v), nan=-1) for v in (ours.answer[name], values)
        )
        if found.shape != expected.shape:
            return agreed(np.inf, limit, f"{name} has shape {found.shape}, not {expected.shape}:")
        floor = 1e-12 * np.abs(expected).max(initial=1e-288)
        errors.append(np.max(abs(found * 1.0 - expected) / (abs(expected) + floor), initial=0))
    return agreed(max(errors), limit, "worst value")


def exit_if_answers_differed() -> None:
    if DISAGREEMENTS:
        raise SystemExit(f"{len(DISAGREEMENTS)} of the answers differ by more than they may.")
