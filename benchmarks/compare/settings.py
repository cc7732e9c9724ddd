"""Where the tokens lie and how they are consumed, in the order in which the settings run."""

from dataclasses import dataclass

FAR_DELAY_S = 0.03


@dataclass(frozen=True)
class Setting:
    name: str
    title: str
    rounds: int
    cap_s: float
    """A slow run is stopped this long after its start-up."""
    patience_s: float
    """A run is slow if its epoch would take longer than this."""
    delay_s: float | None = None
    """The bucket's, for each request. Without one, the files are local."""
    step_s: float = 0
    copies: int = 1
    """How many times the corpus holds each file, as hard links."""
    lender: str | None = None
    """The setting whose choice of set-ups serves until this one is tuned itself."""
    only: tuple[str, ...] = ()
    """Who runs, unless others are asked for. Everybody, if empty."""
    without: tuple[str, ...] = ()

    @property
    def is_remote(self) -> bool:
        return self.delay_s is not None

    def invites(self, name: str) -> bool:
        return name not in self.without and (not self.only or name in self.only)


# Cold comes last, as it empties the page cache. Its cap is the longest, as a loader that reads at
# random is slow until it has filled that cache.
SETTINGS = {
    setting.name: setting
    for setting in (
        Setting("warm", "Local, warm page cache", rounds=5, cap_s=2, patience_s=4),
        Setting(
            "large",
            "Local, ten times the tokens",
            rounds=1,
            cap_s=2,
            patience_s=4,
            copies=10,
            lender="warm",
            only=("streamtok", "dataloader"),
        ),
        Setting("far", "S3 behind 30 ms", rounds=3, cap_s=3, patience_s=12, delay_s=FAR_DELAY_S),
        Setting(
            "near",
            "S3 with no delay",
            rounds=1,
            cap_s=3,
            patience_s=12,
            delay_s=0,
            lender="far",
            without=("earlier",),
        ),
        Setting(
            "step",
            "S3 behind 30 ms, with a 10 ms step",
            rounds=1,
            cap_s=5,
            patience_s=0,
            delay_s=FAR_DELAY_S,
            step_s=0.01,
            only=("streamtok", "litdata", "datatrove", "zephon"),
        ),
        Setting(
            "cold",
            "Local, cold page cache",
            rounds=3,
            cap_s=5,
            patience_s=8,
            lender="warm",
            without=("earlier",),
        ),
    )
}
