"""What a run measured, and how our figures stand against the targets."""

from dataclasses import dataclass

from benchmarks.formats import OURS, Format
from benchmarks.job import Setting
from benchmarks.limits import Limits
from benchmarks.method import Speeds
from benchmarks.models import Model, Targets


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
    """One run of the suite. A derived figure is None when the run left out something that it needs."""

    model: Model
    weight_format: Format
    cpu: str
    threads: int
    limits: Limits | None
    measurements: list[Measurement]
    earlier: Measurement | None = None  # ours at another revision, which is no peer

    @property
    def targets(self) -> Targets:
        return self.model.targets[self.weight_format.name]

    @property
    def ours(self) -> Measurement | None:
        return next((each for each in self.measurements if each.engine == OURS), None)

    @property
    def fastest_peer(self) -> Speeds | None:
        peers = [each.speeds for each in self.measurements if each.engine != OURS]
        return Speeds(*map(max, zip(*peers, strict=True))) if peers else None

    @property
    def target(self) -> dict[str, float] | None:
        """The tokens a second to reach, for each workload that has a target."""
        if not self.fastest_peer:
            return None
        wanted = {name: ratio * getattr(self.fastest_peer, name) for name, ratio in self.targets.ratios.items()}
        if (share := self.targets.max_share_of_limit) is None:
            return wanted
        if not self.limits:
            return None
        return {name: min(speed, share * getattr(self.limits.speeds, name)) for name, speed in wanted.items()}

    @property
    def ratio(self) -> Speeds | None:
        if not (self.ours and self.fastest_peer):
            return None
        return Speeds(*(ours / peer for ours, peer in zip(self.ours.speeds, self.fastest_peer, strict=True)))

    @property
    def ratio_to_earlier(self) -> Speeds | None:
        if not (self.ours and self.earlier):
            return None
        return Speeds(*(now / then for now, then in zip(self.ours.speeds, self.earlier.speeds, strict=True)))

    @property
    def share_of_limit(self) -> Speeds | None:
        if not (self.ours and self.limits):
            return None
        return Speeds(*(ours / limit for ours, limit in zip(self.ours.speeds, self.limits.speeds, strict=True)))

    @property
    def met(self) -> dict[str, bool]:
        verdicts = {}
        if self.ours and self.target:
            verdicts = {name: getattr(self.ours.speeds, name) >= speed for name, speed in self.target.items()}
        if self.ours and self.ours.kl is not None and self.targets.max_kl is not None:
            verdicts["kl"] = self.ours.kl <= self.targets.max_kl
        return verdicts
