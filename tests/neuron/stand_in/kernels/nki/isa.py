def dma_copy(dst, src):
    dst.copy_(src)
