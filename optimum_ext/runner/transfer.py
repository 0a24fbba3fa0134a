"""Copies between the host and the device that don't make the host wait for the device's earlier work."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

_ALIGNMENT = 4  # in words. A compiled graph copies an input that isn't aligned to 16 bytes
_MOST_PINNED_BYTES = 1 << 28  # torch never gives pinned memory back, so a long prompt's logits are waited for


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


class Buffers:
    """On the device, a tensor like each of these, whose elements are 4 bytes. One copy fills them all."""

    def __init__(self, like: Sequence[Tensor], device: torch.device) -> None:
        *self._starts, size = accumulate((-(-own.numel() // _ALIGNMENT) * _ALIGNMENT for own in like), initial=0)
        self._whole = torch.empty(size, dtype=torch.int32, device=device)
        self.tensors = [
            self._whole[start : start + own.numel()].view(own.dtype).view(own.shape)
            for start, own in zip(self._starts, like, strict=True)
        ]

    def fill(self, values: Sequence[Tensor]) -> None:
        # New memory each time, since the device may not have come to the last copy yet.
        host = torch.empty(len(self._whole), dtype=torch.int32, device="cpu", pin_memory=self._whole.is_cuda)
        words = host.numpy()
        for start, own in zip(self._starts, values, strict=True):
            words[start : start + own.numel()] = own.numpy().ravel().view(np.int32)
        self._whole.copy_(host, non_blocking=True)


class HostCopy:
    """It is made when the device gets to it, so reading it doesn't wait for whatever is launched later."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._done = tensor, None
        if tensor.is_cuda:
            self._tensor = tensor.to("cpu", non_blocking=tensor.nbytes <= _MOST_PINNED_BYTES)
            self._done = torch.cuda.current_stream(tensor.device).record_event()

    def read(self) -> Tensor:
        if self._done is not None:
            self._done.synchronize()
        return self._tensor
