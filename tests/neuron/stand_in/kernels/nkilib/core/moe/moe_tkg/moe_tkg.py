import torch
from nkilib.core.utils.common_types import ExpertAffinityScaleMode, activate


def moe_tkg(x, gate_up, down, affinities, index, is_all_expert, activation_fn, expert_affinities_scaling_mode):
    assert (is_all_expert, expert_affinities_scaling_mode) == (False, ExpertAffinityScaleMode.POST_SCALE)
    assert (affinities.dtype, index.dtype, x.shape[1] % 128) == (torch.float32, torch.int32, 0)
    assert index.shape[0] <= 128
    assert index.shape[1] <= 16
    gate, up = torch.einsum("th,tkhni->ntki", x, gate_up[index])
    each = torch.einsum("tki,tkih->tkh", activate(gate, activation_fn) * up, down[index])
    return (each * affinities.gather(1, index)[:, :, None]).sum(1).to(x.dtype)
