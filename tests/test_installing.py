"""The package as a stranger gets it: in a new environment, outside the checkout."""

import json
import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest
import requests

from optimum_ext.backends.cpu.toolchain import instruction_sets_of

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.full


@pytest.mark.parametrize("form", ["platform wheel", "wheel", "git"])
def test_it_exports_generates_and_serves_once_installed(form, llama, tmp_path):
    programs, environment = (
        tmp_path / "env/bin",
        {name: each for name, each in os.environ.items() if name != "PYTHONPATH"},
    )

    def run(program, *arguments, **changes):
        done = subprocess.run(
            [program, *arguments], capture_output=True, text=True, cwd=tmp_path, env=environment | changes
        )
        assert done.returncode == 0, done.stderr
        return done

    run(sys.executable, "-m", "venv", "env")
    if form == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", ROOT)
    elif form == "platform wheel":
        run("make", "-C", ROOT, "wheel", HATCH_BUILD_LOCATION=str(tmp_path))
    run(programs / "pip", "install", "torch==2.13.0", next(tmp_path.glob("*.whl"), f"git+{ROOT.as_uri()}"))
    (package,) = tmp_path.glob("env/lib/*/site-packages/optimum_ext")
    sources = "backends/cpu/csrc"
    assert sorted(os.listdir(package / sources)) == sorted(os.listdir(ROOT / "optimum_ext" / sources))
    assert (package / "py.typed").exists()

    cli, answer = programs / "optimum-cli", ("neuron", "generate", "-m", "tiny", "--prompt=Hi", "--max_new_tokens=6")
    exported, generated = run(cli, "export", "neuron", "-m", llama, "--target=cpu", "tiny"), run(cli, *answer)
    assert "warning" not in (exported.stderr + generated.stderr).lower()
    is_built = form == "platform wheel"
    builds = instruction_sets_of(platform.machine()) if is_built else []
    assert len(list(package.glob("backends/cpu/prebuilt/*"))) == len(builds)
    bare = run(
        cli, *answer, *["--require_compiled"] * is_built, PATH=str(programs), OPTIMUM_EXT_CACHE=str(tmp_path / "empty")
    )
    assert (bare.stdout, "Install g++" in bare.stderr) == (generated.stdout, not is_built)
    serve = [cli, "neuron", "serve", "-m", "tiny", "--port=0", "--json"]
    with subprocess.Popen(serve, stdout=subprocess.PIPE, cwd=tmp_path, env=environment) as server:
        try:
            url = json.loads(server.stdout.readline())["url"]
            reply = requests.post(f"{url}/v1/completions", json={"prompt": "Hi", "max_tokens": 6}, timeout=60).json()
        finally:
            server.terminate()
    assert (reply["choices"][0]["text"], server.returncode) == (generated.stdout.removesuffix("\n"), 0)
