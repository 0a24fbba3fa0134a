"""Outside backends/ and the table of targets, no code asks which back end or target it has."""

import ast
from pathlib import Path

import optimum_ext
from optimum_ext.backends.registry import BACKENDS

PACKAGE = Path(optimum_ext.__file__).parent
NAMES = {name for backend in BACKENDS for name in (backend.name, *backend.targets)}


def comparisons_with_names(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Compare | ast.MatchValue):
            constants = {inner.value for inner in ast.walk(node) if isinstance(inner, ast.Constant)}
            keywords = {
                getattr(inner.value, "value", None) for inner in ast.walk(node) if isinstance(inner, ast.keyword)
            }
            if NAMES & (constants - keywords):  # device="cpu" is torch's name for the host
                yield ast.unparse(node)


def test_a_comparison_with_a_name_is_found():
    source = 'a = target in ("cpu", "trn2"); b = backend.name != "eager"; c = torch.ones(1, device="cpu") < 2'
    assert list(comparisons_with_names(source)) == ["target in ('cpu', 'trn2')", "backend.name != 'eager'"]


def test_no_module_outside_the_back_ends_compares_with_a_name():
    exempt = {*(PACKAGE / "backends").rglob("*.py"), PACKAGE / "configs/target.py"}
    found = {
        f"{path.relative_to(PACKAGE)}: {comparison}"
        for path in set(PACKAGE.rglob("*.py")) - exempt
        for comparison in comparisons_with_names(path.read_text())
    }
    assert found == set()
