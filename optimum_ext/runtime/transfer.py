"""Copies between the host and the device that don't make the host wait for the device's earlier work."""

import torch
from torch import Tensor


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


class HostCopy:
    """It is made when the device gets to it, so reading it doesn't wait for whatever is launched later."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._done = tensor, None
        if tensor.is_cuda:
            self._tensor = tensor.to("cpu", non_blocking=True)
            self._done = torch.cuda.current_stream(tensor.device).record_event()

    def read(self) -> Tensor:
        if self._done is not None:
            self._done.synchronize()
        return self._tensor
