from enum import Enum

from torch.nn import functional

ActFnType = Enum("ActFnType", "SiLU GELU_Tanh_Approx")
NormType = Enum("NormType", "NO_NORM RMS_NORM")
ExpertAffinityScaleMode = Enum("ExpertAffinityScaleMode", "NO_SCALE POST_SCALE")


def activate(x, function):
    return functional.silu(x) if function is ActFnType.SiLU else functional.gelu(x, approximate="tanh")
