"""Building the C++ kernels, and calling them from Python."""

import ctypes
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...errors import CompilationError, StepError
from ...ops.sampling import RANKED
from .toolchain import Compiler, instruction_flags

SOURCES = Path(__file__).parent / "csrc"

_TORCH = Path(torch.__file__).parent
_FLAGS = ("-std=c++17", "-O3", "-fPIC", "-fopenmp", "-ffp-contract=fast", "-fno-strict-aliasing", "-fvisibility=hidden")

_pointer_of_capsule = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_capsule_of_pointer = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)


def build_kernels(compiler: Compiler, instruction_set: str, soname: str, folder: Path) -> Path:
    """Graphs link to the library by its soname, so they find it wherever it was loaded from."""

    def run(*arguments: str | Path) -> None:
        compiler.run(folder, *_FLAGS, *instruction_flags(instruction_set), *arguments)

    def compile_one(source: Path) -> Path:
        run("-isystem", _TORCH / "include", "-c", source, "-o", folder / f"{source.stem}.o")
        return folder / f"{source.stem}.o"

    with ThreadPoolExecutor() as pool:
        objects = list(pool.map(compile_one, sorted(SOURCES.glob("*.cpp"))))
    run("-shared", *objects, f"-Wl,-soname,{soname}", "-L", _TORCH / "lib", "-ltorch_cpu", "-o", folder / soname)
    return folder / soname


def c_declaration(op: Any) -> str:
    """The C function that AOTInductor calls for an op."""
    types = {"Tensor": "AtenTensorHandle", "Optional[Tensor]": "AtenTensorHandle*", "int": "int64_t", "float": "double"}
    parameters = [types[str(argument.type)] for argument in op._schema.arguments]
    return f"AOTITorchError {_symbol(op)}({', '.join(parameters)}, AtenTensorHandle* result = nullptr)"


def _symbol(op: Any) -> str:
    return f"aoti_torch_cpu_{op._opname}"


class Kernels:
    """The loaded library. Compiled graphs call it directly; this is the way in from Python."""

    def __init__(self, path: Path) -> None:
        try:
            self._library = ctypes.CDLL(str(path))
        except OSError as cause:
            raise CompilationError(
                f"The compiled kernels can't be loaded: {cause}. Set OPTIMUM_EXT_CACHE to a folder that may hold code."
            ) from cause
        self._library.oe_take_error.restype = ctypes.c_char_p
        self._library.oe_draw.argtypes = [ctypes.c_int64] * 5 + [ctypes.c_void_p] * 9
        self.lanes: int = self._library.oe_lanes()  # columns in a strip of a packed weight
        self.seat_bytes: int = self._library.oe_seat_bytes()  # of shared memory, for each rank of a group
        # Between these two, only the kernels use more than one thread.
        self.begin_small_step = self._library.oe_begin_small_step
        self.end_small_step = self._library.oe_end_small_step

    def take_error(self) -> str:
        """What this thread's last failed call objected to, once."""
        return self._library.oe_take_error().decode()

    def pack(self, plain: Tensor, packed: Tensor) -> None:
        self._invoke("oe_pack", [("Tensor", plain), ("Tensor", packed)])

    def draw(
        self, logits: NDArray[Any], places: Sequence[int], draws: Sequence[NDArray[Any]], most: int
    ) -> NDArray[Any]:
        """A HostKernel. It runs at every step, so it passes addresses rather than tensors' handles."""
        (available, vocabulary), rows = logits.shape, len(places)
        if max(places) >= available:
            raise StepError(f"There are {available} rows of logits, and none at {max(places)}.")
        drawn = np.empty((rows, RANKED + 2 * most), np.float32)
        arrays = np.ascontiguousarray(logits, np.float32), *draws, np.array(places, np.int32), drawn
        sizes = rows, vocabulary, draws[2].shape[1], draws[3].shape[1], most
        if self._library.oe_draw(*sizes, *[array.ctypes.data for array in arrays]):
            raise StepError(self.take_error())
        return drawn

    def call(self, op: Any, *arguments: Any) -> Any:
        """The tuned form of an op."""
        typed = [(str(formal.type), value) for formal, value in zip(op._schema.arguments, arguments, strict=True)]
        result = ctypes.c_void_p()
        self._invoke(_symbol(op), typed, ctypes.byref(result))
        if not result:
            return None
        # The function for a single tensor never frees its handle.
        return torch._C._aoti.alloc_tensors_by_stealing_from_void_ptrs([_capsule_of_pointer(result, None, None)])[0]

    def _invoke(self, symbol: str, typed: list[tuple[str, Any]], *results: Any) -> None:
        capsules = []

        def convert(kind: str, value: Any) -> Any:
            if not isinstance(value, Tensor):
                return {"int": ctypes.c_int64, "float": ctypes.c_double}.get(kind, ctypes.c_void_p)(value)
            capsules.append(torch._C._aoti.unsafe_alloc_void_ptr_from_tensor(value))
            handle = ctypes.c_void_p(_pointer_of_capsule(capsules[-1], None))
            return handle if kind == "Tensor" else ctypes.byref(handle)

        try:
            if self._library[symbol](*(convert(kind, value) for kind, value in typed), *results):
                raise StepError(self.take_error())
        finally:
            torch._C._aoti.alloc_tensors_by_stealing_from_void_ptrs(capsules)  # frees the handles
