"""What `quiree bench --json` writes. Times are in seconds, and rates are for one second."""

from pathlib import Path

import msgspec
from msgspec import Struct

from quiree.runtime import files
from quiree.runtime.errors import ArgumentError
from quiree.runtime.parity import Status

FORMAT = 1

# The way that leaves out the cost of the call: one more link in a chain of dispatches.
KERNEL = "kernel"
# The peer that is the same program, in portable forms.
PORTABLE = "IREE without our kernels"


class Timing(Struct, frozen=True):
    median: float
    # From the first quartile to the third.
    spread: float
    samples: int


class Peer(Struct, frozen=True):
    """Another library on the same work. Only a right answer has a time."""

    name: str
    status: Status
    reason: str | None = None
    timing: Timing | None = None


class Limits(Struct, frozen=True):
    """The most that a device gave: bytes moved, and FLOPs in each arithmetic."""

    bandwidth: float | None = None
    peaks: dict[str, float] = {}
    # What measured them.
    method: str = ""


class Case(Struct, frozen=True, kw_only=True):
    """One entry at one token count on one variant. Only a right answer has a time."""

    entry: str
    # The entry's name, with the token count where it has several.
    name: str
    variant: str
    op: str | None = None
    tokens: int | None = None
    status: Status
    reason: str | None = None
    nmse: float | None = None
    # Of a prepared call, with its arguments on the device.
    timing: Timing | None = None
    # "loaded", "jit" and `KERNEL`, where they were timed.
    ways: dict[str, Timing] = {}
    # The least that it must read and write, and twice its multiply-adds.
    bytes: int = 0
    flops: int = 0
    arithmetic: str | None = None
    # Measured in the same turns as this case.
    limits: Limits = Limits()
    peers: tuple[Peer, ...] = ()
    # What `--compare` found for `best`.
    earlier: Timing | None = None

    @property
    def best(self) -> Timing | None:
        """The kernel's time where it was told apart from the call's, and otherwise the call's."""
        return self.ways.get(KERNEL, self.timing)

    @property
    def seconds(self) -> float | None:
        return self.best.median if self.best else None

    @property
    def floors(self) -> dict[str, float]:
        """The seconds that it would take at each limit that was measured."""
        peak, bandwidth = self.limits.peaks.get(self.arithmetic or ""), self.limits.bandwidth
        floors = {"bandwidth": self.bytes / bandwidth} if bandwidth else {}
        return floors | ({"peak": self.flops / peak} if peak else {})

    @property
    def share(self) -> float | None:
        """Of whichever limit binds it."""
        return max(self.floors.values()) / self.seconds if self.floors and self.seconds else None


class Rate(Struct, frozen=True, kw_only=True):
    """A whole model on one workload. Its timings are for one token."""

    name: str
    variant: str
    status: Status
    reason: str | None = None
    timing: Timing | None = None
    peers: tuple[Peer, ...] = ()
    earlier: Timing | None = None

    @property
    def best(self) -> Timing | None:
        return self.timing

    @property
    def seconds(self) -> float | None:
        return self.timing.median if self.timing else None


class Part(Struct, frozen=True):
    """What one op takes of a model's step."""

    step: str
    variant: str
    op: str
    calls: int
    # Of all those calls, each timed apart from the model, and of the whole step in the model.
    seconds: float
    step_seconds: float | None = None


class Results(Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    # By variant: the device's name, and the medians of its limits.
    devices: dict[str, str]
    limits: dict[str, Limits] = {}
    cases: list[Case]
    rates: list[Rate] = []
    parts: list[Part] = []
    # Targets that were asked for by name and could not run, with the reason.
    unavailable: dict[str, str] = {}
    versions: dict[str, str] = {}

    @property
    def rows(self) -> list[Case | Rate]:
        return [*self.rates, *self.cases]

    @property
    def exit_status(self) -> int:
        statuses = {row.status for row in self.rows}
        return 1 if "fail" in statuses else 3 if self.unavailable or "pass" not in statuses else 0


def read_results(path: Path) -> Results:
    try:
        results = msgspec.json.decode(files.read_text(path), type=Results)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ArgumentError(f"{path} is not what `quiree bench --json` writes: {error}") from None
    if results.format > FORMAT:
        raise ArgumentError(
            f"{path} has format {results.format}, but this quiree reads up to {FORMAT}; upgrade it"
        )
    return results
