import pytest

from tests.server.served import Served


@pytest.fixture(scope="session")
def server(llama, tmp_path_factory):
    """Tests that share it carry the mark xdist_group("server")."""
    flags = "--target", "cpu", "--require_compiled", "--pa_block_size", 4
    with Served(tmp_path_factory.mktemp("server"), llama, *flags, levers=True) as served:
        yield served
