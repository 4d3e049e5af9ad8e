"""Continuing a run when torchrun starts its ranks again, as `--max-restarts` does."""

import os
from itertools import count
from pathlib import Path

from qnet.files import read_bytes, write_bytes
from qnet.train.ranks import Ranks

_run_numbers = count(1)  # A script may make several runs, and each continues in its own folder.


class Launch:
    """One run's note in the log folder of torchrun, which outlives the ranks but not torchrun.

    So only the very run that this torchrun began is continued, never an older one of its name.
    """

    def __init__(self, ranks: Ranks) -> None:
        error_file = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", ""))  # LOGS/attempt_N/RANK/FILE
        self._ranks, self._note = ranks, None
        if ranks.is_distributed and error_file.match("attempt_*/*/*"):
            self._note = error_file.parents[2] / f"qnet-run-{next(_run_numbers)}"

    def earlier_folder(self) -> str | None:
        """The run's folder, if an earlier attempt had begun it."""
        own = os.fsdecode(read_bytes(self._note)) if self._note and self._note.exists() else None
        return next(filter(None, self._ranks.gather(own)), None)

    def remember(self, folder: Path) -> None:
        if self._note and os.environ.get("LOCAL_RANK") == "0":
            write_bytes(self._note, os.fsencode(folder))
