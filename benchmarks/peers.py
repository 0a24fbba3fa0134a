"""Installs the peers and converts checkpoints for them, all under one folder. Finished steps are not repeated."""

import hashlib
import os
import shutil
import sys
import tarfile
import zlib
from argparse import ArgumentParser
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from benchmarks.cpu import cpu_field
from benchmarks.ggml import LLAMA_CPP, GgmlEngine
from benchmarks.models import Model
from benchmarks.processes import progress, run
from benchmarks.random_model import write_random_model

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
# What holds oneDNN, which OpenVINO and torch both use, torch's own kernels and MKL to AVX2.
AVX2_VARIABLES = {
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "OV_CPU_MAX_ISA": "AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}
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
        if (config := model.random_config) is None:
            return model.checkpoint()
        folder = self.cache / model.name / f"random-{zlib.crc32(repr(config).encode()):08x}"
        return built(folder, config, lambda: write_random_model(config, folder))

    def python(self, name: str, packages: tuple[str, ...]) -> Path:
        folder = self.cache / f"{name}-venv"
        python = folder / "bin" / "python"

        def install() -> None:
            run(sys.executable, "-m", "venv", folder)
            # Alone and first, or the other packages' ranges would choose the newest CUDA build.
            run(python, "-m", "pip", "install", "--no-compile", TORCH)
            run(python, "-m", "pip", "install", "--no-compile", TORCH, *packages)
            run(python, "-m", "pip", "uninstall", "--yes", *UNWANTED)

        built(folder, (sys.version_info[:2], TORCH, packages), install)
        return python

    def converter_python(self) -> Path:
        return self.python("converter", CONVERTER_PACKAGES)

    def openvino_python(self) -> Path:
        return self.python("openvino", OPENVINO_PACKAGES)

    def ggml_sources(self, engine: GgmlEngine) -> Path:
        folder = self.cache / engine.folder_name

        def download() -> None:
            sdist = ("--no-deps", "--no-binary", engine.package, f"{engine.package}=={engine.version}")
            run(sys.executable, "-m", "pip", "download", "--dest", folder, *sdist)
            with tarfile.open(folder / f"{folder.name}.tar.gz") as archive:
                archive.extractall(self.cache, filter="data")
            for name, text in engine.patches:
                (path := folder / "vendor" / engine.name / name).parent.mkdir(exist_ok=True)
                path.write_text(text)
            for name, old, new in engine.edits:
                (path := folder / "vendor" / engine.name / name).write_text(path.read_text().replace(old, new))

        return built(folder, (*engine.patches, *engine.edits), download) / "vendor" / engine.name

    def ggml_build(self, engine: GgmlEngine, avx2: bool = False) -> Path:
        """A folder of the engine's programs and libraries, or with `avx2` of its kernels' library alone."""
        sources = self.ggml_sources(engine)
        folder, targets = self.cache / f"{engine.folder_name}-{'avx2' if avx2 else 'native'}", engine.targets(avx2)
        options = (*engine.options(avx2), f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={folder / 'bin'}")

        def build() -> None:
            run("cmake", "-S", sources, "-B", folder, *options)
            run("cmake", "--build", folder, "--target", *targets, "-j", os.cpu_count())

        # A native build is right only for the CPU that made it.
        return built(folder, (options, targets, avx2 or cpu_field("flags", "Features")), build) / "bin"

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

        def convert() -> None:
            converter = self.ggml_sources(LLAMA_CPP) / "convert_hf_to_gguf.py"
            options = (*model.gguf_options, "--outtype", weights, "--outfile", gguf)
            run(self.converter_python(), converter, checkpoint, *options)

        def quantize() -> None:
            run(self.ggml_build(LLAMA_CPP) / "llama-quantize", self.gguf_model(model, "bf16"), gguf, weights)

        built(gguf.parent, (checkpoint.name, LLAMA_CPP.version), convert if weights in CONVERTED_GGUF else quantize)
        return gguf
