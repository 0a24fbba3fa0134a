import torch

sbuf, shared_hbm = "sbuf", "shared_hbm"


class tile_size:
    total_available_sbuf_size = 224 * 1024


def ndarray(shape, dtype, buffer):
    assert buffer == shared_hbm or shape[0] <= 128
    return torch.empty(shape, dtype=dtype)
