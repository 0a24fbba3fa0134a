import nki
import torch


@nki.jit
def attention_cte(
    q, k, v, scale=1.0, causal_mask=True, k_prior=None, v_prior=None, prior_used_len=None, sliding_window=None,
    tp_q=True, tp_k=False,
):  # fmt: skip
    assert (scale, causal_mask, tp_q, tp_k) == (1.0, True, True, True)
    assert q.dtype == k.dtype == v.dtype
    assert q.shape[0] <= 512
    assert q.shape[2] <= 128
    at = torch.arange(q.shape[1])
    positions, is_used = at, at >= 0
    if k_prior is not None:
        assert (prior_used_len.shape, prior_used_len.dtype) == ((1,), torch.int32)
        earlier = torch.arange(k_prior.shape[1]) - prior_used_len
        k, v = torch.cat((k_prior, k), 1), torch.cat((v_prior, v), 1)
        positions, is_used = torch.cat((earlier, at)), torch.cat((earlier < 0, is_used))
    k, v = (each.float().repeat_interleave(q.shape[0] // k.shape[0], dim=0) for each in (k, v))
    behind = at[:, None] - positions
    is_hidden = (behind < 0) | (behind >= (sliding_window or k.shape[1])) | ~is_used
    return ((q.float() @ k.mT).masked_fill(is_hidden, -torch.inf).softmax(-1) @ v).to(q.dtype)
