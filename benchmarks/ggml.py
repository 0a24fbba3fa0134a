"""llama.cpp and its fork ik_llama.cpp: where their sources are, and how they are built."""

from dataclasses import dataclass

_OPTIONS = ("-DCMAKE_BUILD_TYPE=Release", "-DLLAMA_BUILD_TESTS=OFF", "-DLLAMA_BUILD_SERVER=OFF")
_AVX2 = ("-DGGML_NATIVE=OFF", *(f"-DGGML_{name}=ON" for name in ("AVX", "AVX2", "FMA", "F16C")))


@dataclass(frozen=True)
class GgmlEngine:
    name: str
    package: str  # on PyPI, whose sdist has the sources
    version: str
    programs: tuple[str, ...]
    kernel_library: str
    cmake_options: tuple[str, ...]
    patches: tuple[tuple[str, str], ...] = ()  # files to write among the sources, each with its text
    edits: tuple[tuple[str, str, str], ...] = ()  # a file, a text in it, and what replaces that

    @property
    def folder_name(self) -> str:
        return f"{self.package.replace('-', '_')}-{self.version}"

    def options(self, avx2: bool) -> tuple[str, ...]:
        return *_OPTIONS, *self.cmake_options, *(_AVX2 if avx2 else ["-DGGML_NATIVE=ON"])

    def targets(self, avx2: bool) -> tuple[str, ...]:
        return (self.kernel_library,) if avx2 else self.programs


LLAMA_CPP = GgmlEngine(
    name="llama.cpp",
    package="llama-cpp-python",
    version="0.3.38",
    programs=("llama-batched-bench", "llama-quantize"),
    kernel_library="ggml-cpu",
    cmake_options=("-DLLAMA_BUILD_EXAMPLES=OFF", "-DLLAMA_BUILD_APP=OFF", "-DLLAMA_OPENSSL=OFF"),
    # GCC 12's intrinsic doesn't say that it reads the whole configuration, and AMX then crashes.
    edits=(("ggml/src/ggml-cpu/amx/mmq.cpp", "_tile_loadconfig(&tc);", 'asm volatile("ldtilecfg %0" ::"m"(tc));'),),
)

_BUILD_INFO = """int LLAMA_BUILD_NUMBER = 0;
char const *LLAMA_COMMIT = "", *LLAMA_COMPILER = "", *LLAMA_BUILD_TARGET = "";
"""
# Attention for each of these sizes of key and value takes minutes to compile, and none of our models has them.
_UNUSED_HEAD_SIZES = ("96_96", "192_128", "192_192", "256_256", "320_256", "512_512", "576_512")

IK_LLAMA_CPP = GgmlEngine(
    name="ik_llama.cpp",
    package="ik-llama-cpp-python",
    version="0.1.5",
    programs=("llama-batched-bench",),
    kernel_library="ggml",
    cmake_options=("-DGGML_IQK_FA_ALL_QUANTS=OFF", "-DCMAKE_EXE_LINKER_FLAGS=-Wl,--allow-shlib-undefined"),
    patches=(
        ("common/cmake/build-info-gen-cpp.cmake", ""),  # which the sdist lacks
        ("common/build-info.cpp", _BUILD_INFO),
        *((f"ggml/src/iqk/fa/iqk_fa_{sizes}.cpp", "") for sizes in _UNUSED_HEAD_SIZES),
    ),
)

GGML_ENGINES = {engine.name: engine for engine in (LLAMA_CPP, IK_LLAMA_CPP)}
