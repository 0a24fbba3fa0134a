import nki
from nkilib.core.utils.common_types import NormType, activate
from torch.nn import functional


@nki.jit
def mlp(
    hidden_tensor, gate, up, down, activation_fn, fused_add_tensor=None, normalization_type=NormType.NO_NORM,
    normalization_weights_tensor=None, eps=1e-6,
):  # fmt: skip
    (_, _, hidden), x = hidden_tensor.shape, hidden_tensor
    assert hidden % 128 == 0
    x = x if fused_add_tensor is None else x + fused_add_tensor
    if normalization_type is NormType.RMS_NORM:
        x = functional.rms_norm(x, (hidden,), normalization_weights_tensor[0], eps)
    return [(activate(x @ gate, activation_fn) * (x @ up)) @ down]
