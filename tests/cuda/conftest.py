import pytest
import torch

pytest.importorskip("triton", reason="Triton is built for Linux alone")
HAS_GPU = torch.cuda.is_available()


@pytest.fixture(params=[*["cpu"] * (not HAS_GPU), pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    """On the CPU, kernels run under Triton's interpreter. A process has that or the GPU, and never both."""
    return request.param


@pytest.fixture(params=["float32", "float16", "bfloat16"])
def dtype(request):
    return getattr(torch, request.param)


def pytest_collection_modifyitems(items):
    """The interpreter has no arithmetic in bfloat16."""

    def can_run(item):
        chosen = item.callspec.params if hasattr(item, "callspec") else {}
        return (chosen.get("device"), chosen.get("dtype")) != ("cpu", "bfloat16")

    items[:] = filter(can_run, items)
