class TopK:
    """As neuronx-distributed fbac349 calls it in operators/topk.py. It takes the last axis."""

    @classmethod
    def apply(cls, input, k, dim):
        values, indices = input.sort(dim=-1, descending=True)
        return values[..., :k], indices[..., :k].int()
