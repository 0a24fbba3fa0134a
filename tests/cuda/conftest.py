from pathlib import Path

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


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The interpreter has no arithmetic in bfloat16. What is `full` here is slow only under the interpreter."""
    for item in items:
        if item.path.parent == Path(__file__).parent and item.get_closest_marker("cuda"):
            item.own_markers[:] = [mark for mark in item.own_markers if mark.name != "full"]

    def can_run(item):
        chosen = item.callspec.params if hasattr(item, "callspec") else {}
        is_bfloat16 = chosen.get("dtype") == "bfloat16" or chosen.get("pool") is torch.bfloat16
        return not (is_bfloat16 and chosen.get("device") == "cpu")

    items[:] = filter(can_run, items)
