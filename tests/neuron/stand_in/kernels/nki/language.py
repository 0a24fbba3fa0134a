import torch

sbuf, shared_hbm = "sbuf", "shared_hbm"


class tile_size:
    total_available_sbuf_size = 224 * 1024


def ndarray(shape, dtype, buffer):
    assert buffer == shared_hbm or shape[0] <= 128
    return torch.zeros(shape, dtype=dtype)  # Dynamo can't trace the native stand-in's torch.empty
