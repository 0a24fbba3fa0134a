import nki


@nki.jit
def qkv(input, fused_qkv_weights, bias=None):
    (_, tokens, hidden), columns = input.shape, fused_qkv_weights.shape[1]
    assert hidden % 128 == 0
    assert tokens <= 96 or columns <= 4096
    assert bias is None or bias.shape == (1, columns)
    return input @ fused_qkv_weights + (0 if bias is None else bias)
