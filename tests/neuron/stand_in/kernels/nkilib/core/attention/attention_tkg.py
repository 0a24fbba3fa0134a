import torch

from .attention_tkg_utils import block_length


def attention_tkg(q, k_active, v_active, k_prior, v_prior, mask, out, cfg, sbm, active_blocks_table):
    assert (cfg.s_active, cfg.qk_in_sb, cfg.tp_k_prior, cfg.strided_mm1) == (1, True, True, False)
    assert (mask.dtype, active_blocks_table.dtype) == (torch.uint8, torch.uint32)
    table, length = active_blocks_table.long(), block_length(cfg.curr_sprior, cfg.block_len)
    keys = torch.cat((k_prior[table].flatten(1, 2)[:, :-1], k_active.T[:, None]), 1).float()
    values = torch.cat((v_prior[table].flatten(1, 2)[:, :-1], v_active[:, 0]), 1).float()
    position = torch.arange(cfg.curr_sprior)
    place = position // (128 * length) * 128 * length + position % length * 128 + position // length % 128
    scores = q.T.reshape(cfg.bs, cfg.q_head, cfg.d_head).float() @ keys.mT
    weights = scores.masked_fill(mask[place, :, :, 0].permute(1, 2, 0) == 0, -torch.inf).softmax(-1)
    out.copy_((weights @ values)[..., None])
