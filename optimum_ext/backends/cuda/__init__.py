"""NVIDIA GPUs: compiled blocks around Triton kernels, and CUDA graphs."""
