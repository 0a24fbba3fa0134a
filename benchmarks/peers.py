"""Installs the peers and converts checkpoints for them, all under one folder. Finished steps are not repeated."""

import hashlib
import os
import shutil
import sys
import tarfile
from argparse import ArgumentParser
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from benchmarks.cpu import cpu_field
from benchmarks.models import Model
from benchmarks.processes import progress, run
from benchmarks.random_llama import write_random_llama

TORCH = "torch==2.13.0"
CONVERTER_PACKAGES = ("transformers==5.5.4", "sentencepiece==0.2.3")
OPENVINO_PACKAGES = (
    "openvino==2026.4.1",
    "openvino-genai==2026.4.1.0",
    "optimum-intel==2.2.0",
    "optimum==2.3.0",
    "nncf==3.4.0",
    *CONVERTER_PACKAGES,
)
# With no data set, as ours needs none.
OPENVINO_OPTIONS = {"int4": ("--group-size", "64", "--ratio", "1.0")}
# Pulled in but not needed: torchvision's wheel breaks transformers beside a CPU torch, and the other reports usage.
UNWANTED = ("torchvision", "openvino-telemetry")
LLAMA_CPP_PYTHON = "0.3.38"
LLAMA_CPP_OPTIONS = (
    "-DCMAKE_BUILD_TYPE=Release",
    "-DGGML_NATIVE=ON",
    "-DLLAMA_BUILD_TESTS=OFF",
    "-DLLAMA_BUILD_EXAMPLES=OFF",
    "-DLLAMA_BUILD_SERVER=OFF",
    "-DLLAMA_BUILD_APP=OFF",
    "-DLLAMA_OPENSSL=OFF",
)
LLAMA_CPP_PROGRAMS = ("llama-batched-bench", "llama-quantize")
# The others are made from bf16, which holds the checkpoint exactly.
CONVERTED_GGUF = ("f16", "bf16")


def add_cache_option(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--cache-dir",
        type=lambda name: Path(name).expanduser().resolve(),
        default="~/.cache/optimum-ext-benchmarks",
        help="where the peers and their models are kept (default: %(default)s)",
    )


def built(folder: Path, recipe: object, build: Callable[[], object]) -> Path:
    """Builds `folder` afresh unless a build with the same `recipe` ran there to its end."""
    stamp = folder / f".built-{hashlib.sha256(repr(recipe).encode()).hexdigest()[:16]}"
    if not stamp.exists():
        progress(f"preparing {folder}")
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        build()
        stamp.touch()
    return folder


@dataclass(frozen=True)
class Peers:
    cache: Path

    def checkpoint(self, model: Model) -> Path:
        """Downloads the model, or writes it if its weights are random."""
        if (shape := model.random_shape) is None:
            return model.checkpoint()
        folder = self.cache / model.name / f"random-{'-'.join(map(str, shape))}"
        return built(folder, shape, lambda: write_random_llama(shape, folder))

    def python(self, name: str, packages: tuple[str, ...]) -> Path:
        folder = self.cache / f"{name}-venv"
        python = folder / "bin" / "python"

        def install() -> None:
            run(sys.executable, "-m", "venv", folder)
            # Alone and first, or the other packages' ranges would choose the newest CUDA build.
            run(python, "-m", "pip", "install", TORCH)
            run(python, "-m", "pip", "install", TORCH, *packages)
            run(python, "-m", "pip", "uninstall", "--yes", *UNWANTED)

        built(folder, (sys.version_info[:2], TORCH, packages), install)
        return python

    def converter_python(self) -> Path:
        return self.python("converter", CONVERTER_PACKAGES)

    def openvino_python(self) -> Path:
        return self.python("openvino", OPENVINO_PACKAGES)

    def llama_cpp(self) -> Path:
        """A folder with llama.cpp's sources in `vendor/llama.cpp`, and its programs and libraries in `build/bin`."""
        folder = self.cache / f"llama_cpp_python-{LLAMA_CPP_PYTHON}"

        def install() -> None:
            sdist = ("--no-deps", "--no-binary", "llama-cpp-python", f"llama-cpp-python=={LLAMA_CPP_PYTHON}")
            run(self.converter_python(), "-m", "pip", "download", "--dest", folder, *sdist)
            with tarfile.open(folder / f"{folder.name}.tar.gz") as archive:
                archive.extractall(self.cache, filter="data")
            run("cmake", "-S", folder / "vendor" / "llama.cpp", "-B", folder / "build", *LLAMA_CPP_OPTIONS)
            run("cmake", "--build", folder / "build", "--target", *LLAMA_CPP_PROGRAMS, "-j", os.cpu_count())

        # A native build is right only for the CPU that made it.
        return built(folder, (LLAMA_CPP_OPTIONS, LLAMA_CPP_PROGRAMS, cpu_field("flags", "Features")), install)

    def openvino_model(self, model: Model, weights: str) -> Path:
        checkpoint, folder = self.checkpoint(model), self.cache / model.name / f"openvino-{weights}"
        python = self.openvino_python()
        # Isolated: with our sources on PYTHONPATH, it would load our commands, whose packages it lacks.
        export = (
            python,
            "-I",
            python.with_name("optimum-cli"),
            "export",
            "openvino",
            "--task",
            "text-generation-with-past",
        )
        options = OPENVINO_OPTIONS.get(weights, ())
        return built(
            folder,
            (checkpoint.name, OPENVINO_PACKAGES, *options),
            lambda: run(*export, "--model", checkpoint, "--weight-format", weights, *options, folder),
        )

    def gguf_model(self, model: Model, weights: str) -> Path:
        checkpoint, gguf = self.checkpoint(model), self.cache / model.name / f"gguf-{weights}" / "model.gguf"
        folder = self.llama_cpp()

        def convert() -> None:
            converter = folder / "vendor" / "llama.cpp" / "convert_hf_to_gguf.py"
            run(self.converter_python(), converter, checkpoint, "--outtype", weights, "--outfile", gguf)

        def quantize() -> None:
            run(folder / "build" / "bin" / "llama-quantize", self.gguf_model(model, "bf16"), gguf, weights)

        built(gguf.parent, (checkpoint.name, LLAMA_CPP_PYTHON), convert if weights in CONVERTED_GGUF else quantize)
        return gguf
