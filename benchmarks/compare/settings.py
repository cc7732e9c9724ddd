"""Where the tokens lie and how they are consumed, in the order in which the settings run."""

from dataclasses import dataclass

FAR_DELAY_S = 0.03


@dataclass(frozen=True)
class Setting:
    name: str
    title: str
    rounds: int
    cap_s: float
    """How long a loader runs after its start-up, unless it is a leader."""
    fastest_peer: str | None = None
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

    def has_leader(self, name: str) -> bool:
        """Say whether a loader runs to the end in every round. The rest run for `cap_s`."""
        return name in ("streamtok", "earlier", self.fastest_peer)

    def invites(self, name: str) -> bool:
        return name not in self.without and (not self.only or name in self.only)


# Cold comes last, as it empties the page cache. Its cap is the longest, as a loader that reads at
# random is slow until it has filled that cache. Every peer runs in warm and far. The other settings
# keep the leaders, to save time.
_ALL = (
    Setting(
        "warm",
        "Local, warm page cache",
        rounds=5,
        cap_s=2,
        fastest_peer="dataloader",
        without=("earlier",),
    ),
    Setting(
        "large",
        "Local, ten times the tokens",
        rounds=1,
        cap_s=2,
        copies=10,
        lender="warm",
        only=("streamtok", "dataloader"),
    ),
    Setting(
        "far", "S3 behind 30 ms", rounds=3, cap_s=3, fastest_peer="litdata", delay_s=FAR_DELAY_S
    ),
    Setting(
        "near",
        "S3 with no delay",
        rounds=1,
        cap_s=3,
        fastest_peer="litdata",
        delay_s=0,
        lender="far",
        only=("streamtok", "litdata", "datatrove"),
    ),
    Setting(
        "step",
        "S3 behind 30 ms, with a 10 ms step",
        rounds=1,
        cap_s=5,
        delay_s=FAR_DELAY_S,
        step_s=0.01,
        only=("streamtok", "litdata", "datatrove"),
    ),
    Setting(
        "cold",
        "Local, cold page cache",
        rounds=3,
        cap_s=6,
        fastest_peer="dataloader",
        lender="warm",
        only=("streamtok", "dataloader", "litdata", "grain"),
    ),
)
SETTINGS = {setting.name: setting for setting in _ALL}
