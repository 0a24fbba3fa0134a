import pytest

from optimum_ext.cli.main import main


@pytest.fixture
def cli(capsys):
    def run(*arguments):
        capsys.readouterr()
        return main([str(argument) for argument in arguments]), *capsys.readouterr()

    return run
