import pytest

from tests.server.parrot import HERMES, LLAMA, SCRIPTS, build_parrot
from tests.server.served import EAGER, Served


@pytest.fixture(scope="session")
def server(llama, tmp_path_factory):
    """Tests that share it carry the mark xdist_group("server")."""
    flags = "--target", "cpu", "--require_compiled", "--pa_block_size", 4
    with Served(tmp_path_factory.mktemp("server"), llama, *flags, levers=True) as served:
        yield served


@pytest.fixture(scope="session")
def parrots(tmp_path_factory):
    """Tests that share them carry the mark xdist_group("chat")."""
    folder, special = tmp_path_factory.mktemp("parrots"), {"<think>", "</think>", "<|python_tag|>"}
    starting = [
        Served(folder / name, build_parrot(folder / f"{name}-model", SCRIPTS, special, template), *EAGER)
        for name, template in (("hermes", HERMES), ("llama", LLAMA))
    ]
    with starting[0] as hermes, starting[1] as llama:
        yield {"hermes": hermes, "llama": llama}
