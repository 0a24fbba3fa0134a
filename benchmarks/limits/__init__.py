"""The speeds that this machine's memory and arithmetic allow."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

from benchmarks.formats import Format
from benchmarks.method import BATCH_SIZE, Speeds
from benchmarks.models import Model
from benchmarks.processes import compile_native, progress, run

# Whatever the format: a buffer as small as quantized weights would be read partly from a large cache.
BUFFER_BYTES = 1 << 30


@dataclass(frozen=True)
class Limits:
    bytes_a_step: float  # at batch 1
    bytes_per_second: float
    instruction: str
    operations_per_second: float
    speeds: Speeds


def probe(name: str, avx2: bool, *arguments: object) -> str:
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder) / name
        flags = ["-fopenmp", "-ffp-contract=fast", *(["-march=haswell"] if avx2 else [])]
        compile_native(Path(__file__).with_name(f"{name}.cpp"), program, *flags)
        return run(program, *arguments)


class LimitSampler:
    """Keeps the best of several samples: on a shared host, the bandwidth can halve from one minute to the next."""

    def __init__(self, model: Model, weight_format: Format, avx2: bool) -> None:
        self.model, self.weight_format, self.avx2 = model, weight_format, avx2
        self.bandwidths: list[float] = []
        self.dot_rates: list[tuple[float, str]] = []

    def sample(self) -> None:
        progress("sampling the machine's limits")
        self.bandwidths.append(float(probe("bandwidth", self.avx2, BUFFER_BYTES)))
        rates = (line.split() for line in probe("dot_rate", self.avx2).splitlines())
        self.dot_rates += [(float(rate), name) for name, rate in rates if name in self.weight_format.instructions]

    def limits(self) -> Limits:
        bandwidth = max(self.bandwidths)
        rate, instruction = max(self.dot_rates)

        def decode(rows: int) -> float:
            step_bytes = self.weight_format.bytes_read(self.model, rows)
            return min(rows * bandwidth / step_bytes, rate / self.model.decode_operations)

        speeds = Speeds(rate / self.model.prefill_operations, decode(1), decode(BATCH_SIZE))
        return Limits(self.weight_format.bytes_read(self.model, 1), bandwidth, instruction, rate, speeds)
