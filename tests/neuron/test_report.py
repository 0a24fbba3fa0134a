"""The report that `make test-neuron` writes, through the stand-in."""

import re

import pytest


@pytest.mark.full
def test_the_timing_report_has_a_measurement_beside_both_bounds(machine, llama, tmp_path):
    from benchmarks import neuron

    machine.install("xla").plug_in("trn2")
    sizes = ["--tp_degree=1", "--batch_size=2", "--prompt_tokens=16"]
    neuron.main(["--model", str(llama), *sizes, "--report", str(tmp_path / "report.md")])
    text = (tmp_path / "report.md").read_text()
    assert ("1 x trn2" in text, len(re.findall(r"(\| -?[\d,.]+ ){3}\|", text))) == (True, 3)
