"""What a run measured, and how our figures stand against the targets."""

from dataclasses import dataclass

from benchmarks.formats import OURS, Format
from benchmarks.job import Setting
from benchmarks.limits import Limits
from benchmarks.method import Speeds

MAX_SHARE_OF_LIMIT = 0.85


@dataclass(frozen=True)
class Measurement:
    engine: str
    setting: Setting
    version: str
    speeds: Speeds
    kl: float | None


def label(engine: str, setting: Setting) -> str:
    return f"{engine} ({', '.join(f'{name}={value}' for name, value in setting.items())})"


@dataclass(frozen=True)
class Results:
    """A derived figure is None when the run left out something that it needs."""

    weight_format: Format
    cpu: str
    threads: int
    limits: Limits | None
    measurements: list[Measurement]

    @property
    def ours(self) -> Measurement | None:
        return next((each for each in self.measurements if each.engine == OURS), None)

    @property
    def fastest_peer(self) -> Speeds | None:
        peers = [each.speeds for each in self.measurements if each.engine != OURS]
        return Speeds(*map(max, zip(*peers, strict=True))) if peers else None

    @property
    def target(self) -> Speeds | None:
        if not (self.fastest_peer and self.limits):
            return None
        columns = zip(self.weight_format.target_ratios, self.fastest_peer, self.limits.speeds, strict=True)
        return Speeds(*(min(ratio * peer, MAX_SHARE_OF_LIMIT * limit) for ratio, peer, limit in columns))

    @property
    def ratio(self) -> Speeds | None:
        if not (self.ours and self.fastest_peer):
            return None
        return Speeds(*(ours / peer for ours, peer in zip(self.ours.speeds, self.fastest_peer, strict=True)))

    @property
    def met(self) -> dict[str, bool]:
        verdicts = {}
        if self.ours and self.target:
            columns = zip(Speeds._fields, self.ours.speeds, self.target, strict=True)
            verdicts = {workload: ours >= target for workload, ours, target in columns}
        if self.ours and self.ours.kl is not None:
            verdicts["kl"] = self.ours.kl <= self.weight_format.max_kl
        return verdicts
