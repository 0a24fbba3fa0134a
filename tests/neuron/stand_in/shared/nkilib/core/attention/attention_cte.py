"""Stands in for the kernel of aws-neuron/nki-library d2ad3a5, with its first arguments, layouts and limits."""

import torch


def _attend(
    q,
    k,
    v,
    scale=1.0,
    causal_mask=True,
    k_prior=None,
    v_prior=None,
    prior_used_len=None,
    sink=None,
    sliding_window=None,
    tp_q=True,
    tp_k=False,
    tp_out=False,
):
    assert all(unused is None for unused in (k_prior, v_prior, prior_used_len, sink))
    q, k = q if tp_q else q.mT, k if tp_k else k.mT
    assert q.dtype == k.dtype == v.dtype
    assert k.shape == v.shape
    assert q.shape[0] <= 512
    assert q.shape[2] <= 128
    assert scale == 1.0 or not sliding_window
    k, v = (own.float().repeat_interleave(q.shape[0] // k.shape[0], dim=0) for own in (k, v))
    behind = torch.arange(q.shape[1])[:, None] - torch.arange(k.shape[1])
    hidden = (behind < 0) & causal_mask | (behind >= (sliding_window or k.shape[1]))
    result = ((q.float() @ k.mT * scale).masked_fill(hidden, -torch.inf).softmax(-1) @ v).to(q.dtype)
    return result.mT if tp_out else result


class _Kernel:
    function = staticmethod(_attend)

    def __getitem__(self, grid):
        from stand_in_compiler import record

        record(event="kernel", grid=grid)
        return _attend


attention_cte = _Kernel()
