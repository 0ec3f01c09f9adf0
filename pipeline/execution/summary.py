"""The counts that a run ends with, and the two exceptions that carry them."""

from dataclasses import dataclass, field

from stores.errors import Pool5Error
from stores.files import human_bytes


@dataclass
class Summary:
    """What `extract` returns, and `--json` prints."""

    store: str
    features: list[str]
    run: str = ""  # its id
    seen: int = 0  # = stored + set_aside + ignored, over every file that --images named
    stored: int = 0
    set_aside: int = 0
    ignored: int = 0
    unchanged: int = 0  # not read again
    new: int = 0  # new or changed, and not ignored
    new_set_aside: int = 0
    computed: int = 0  # images that went through a network
    moved: int = 0  # rows that followed their files to a new folder or archive
    bad_sidecars: int = 0  # read in this run, and neither UTF-8 text nor valid JSON
    to_retry: int = 0  # set aside for now: the next run reads them again
    reasons: dict[str, int] = field(default_factory=dict)  # why files read in this run were set aside
    seconds: float = 0.0
    load_seconds: float = 0.0  # the part of `seconds` spent starting workers and loading networks
    store_bytes: int = 0

    @property
    def counts(self) -> dict[str, int]:
        """For the run's record."""
        return {name: value for name, value in vars(self).items() if isinstance(value, int) and name != "store_bytes"}

    def __str__(self) -> str:
        lines = [
            f"{self.seen:,} files seen: {self.stored:,} stored, {self.set_aside:,} set aside, {self.ignored:,} ignored "
            f"({self.unchanged:,} unchanged).",
            *(f"  {count:,} set aside in this run: {reason}" for reason, count in self.reasons.items()),
        ]
        if self.bad_sidecars:
            lines.append(f"  {self.bad_sidecars:,} sidecars gave no metadata, as they are not UTF-8 or not valid JSON")
        if self.moved:
            lines.append(f"{self.moved:,} rows followed their files to a new place.")
        lines.append(
            f"{self.computed:,} images computed in {self.seconds:.1f} s by run {self.run}. "
            f"The store {self.store} takes {human_bytes(self.store_bytes)}."
        )
        return "\n".join(lines)


class TooManySetAside(Pool5Error):
    """The run ended and its good files were kept, but too many others were not."""

    def __init__(self, message: str, summary: Summary) -> None:
        super().__init__(message)
        self.summary = summary


class Interrupted(KeyboardInterrupt):
    """Ctrl-C or SIGTERM ended the run. The summary counts what was kept."""

    def __init__(self, summary: Summary) -> None:
        super().__init__()
        self.summary = summary
