"""The folders of the repository that tests read."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
PEERS = ROOT / "tests" / "peers"  # the saved answers of other programs
