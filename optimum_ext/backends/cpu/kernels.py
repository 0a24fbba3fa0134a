"""Calling the kernel library: its entry points, and tensors and groups of ranks as it takes them."""

import ctypes
import weakref
from array import array
from collections.abc import Sequence
from contextlib import AbstractContextManager
from ctypes import c_char_p, c_int64, c_void_p
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...errors import CompilationError, StepError
from ...ops.library import RESULTS
from ..cores import stop_torch_threads, thread_count
from .arguments import pack_arguments
from .program import SAMPLE_ROWS

# What library.cpp calls back into.
_PYTHON = ("PyEval_SaveThread", "PyEval_RestoreThread", "PyErr_CheckSignals", "PyObject_CallFunction", "Py_DecRef")
_SIGNATURES: dict[str, tuple[Any, ...]] = {  # the result first
    "oe_use_python": (None, c_void_p),
    "oe_lanes": (c_int64,),
    "oe_mailbox_bytes": (c_int64,),
    "oe_find_kernel": (c_void_p, c_char_p),
    "oe_new_arena": (c_void_p,),
    "oe_delete_arena": (None, c_void_p),
    "oe_new_program": (c_void_p, c_char_p, c_void_p),
    "oe_delete_program": (None, c_void_p),
    "oe_run_kernel": (c_char_p, c_void_p, c_int64, c_char_p, c_int64),
    "oe_run_program": (c_char_p, c_void_p, c_void_p, c_int64, c_void_p, c_int64),
}


class NativeHandle:
    """The address of an object in the library, which is deleted when this handle is."""

    def __init__(self, address: int, delete: Any) -> None:
        self.address = address
        weakref.finalize(self, delete, address).atexit = False  # another thread may still be in a step by then


class Kernels:
    """The entry points of one build of the library."""

    def __init__(self, path: Path) -> None:
        try:
            # As a PyDLL, so that an exception from a callback or a signal is raised. It releases the GIL by itself.
            self._library = ctypes.PyDLL(str(path))
        except OSError as cause:
            raise CompilationError(
                f"The compiled kernels can't be loaded: {cause}. Set OPTIMUM_EXT_CACHE to a folder that may hold code."
            ) from cause
        for name, (result, *parameters) in _SIGNATURES.items():
            function = getattr(self._library, name)
            function.restype, function.argtypes = result, parameters
        python = (ctypes.cast(ctypes.pythonapi[name], c_void_p) for name in _PYTHON)
        self._library.oe_use_python((c_void_p * len(_PYTHON))(*python))
        self.lanes: int = self._library.oe_lanes()  # columns in a strip of a packed weight
        self.mailbox_bytes: int = self._library.oe_mailbox_bytes()  # of shared memory, for each rank of a group

    def find(self, kernel: str) -> int:
        address = self._library.oe_find_kernel(kernel.encode())
        assert address, f"The library has no kernel named {kernel}."
        return address

    def run(self, kernel: str, *values: Any) -> None:
        """Run one kernel, whose results are among its arguments."""
        if error := self._library.oe_run_kernel(self.find(kernel), thread_count(), pack_arguments(values), len(values)):
            raise StepError(error.decode())

    def call(self, op: Any, *arguments: Any) -> Any:
        """Compute an op with its kernel, and return the result."""
        result = RESULTS[op](*arguments)
        outputs = () if result is None else (result,)
        self.run(op._opname, *arguments, *outputs)
        return result

    def pack(self, plain: Tensor, packed: Tensor) -> None:
        self.run("pack", plain, packed)

    def sample_rows(
        self, logits: NDArray[Any], places: Sequence[int], inputs: Sequence[NDArray[Any]], most: int
    ) -> NDArray[Any]:
        """The kernel for `ops.sampling.sample_rows`."""
        arrays = np.ascontiguousarray(logits, np.float32), *inputs, np.array(places, np.int32)
        return self.call(SAMPLE_ROWS, *map(torch.from_numpy, arrays), most).numpy()

    def new_arena(self) -> NativeHandle:
        return NativeHandle(self._library.oe_new_arena(), self._library.oe_delete_arena)

    def new_program(self, name: str, words: "array[int]") -> NativeHandle:
        address = self._library.oe_new_program(name.encode(), words.buffer_info()[0])
        return NativeHandle(address, self._library.oe_delete_program)

    def run_program(
        self,
        program: NativeHandle,
        arena: NativeHandle,
        sizes: list[int],
        addresses: list[int],
        timer: AbstractContextManager[None],
    ) -> None:
        words, threads = array("q", sizes + addresses), thread_count()
        run, at = self._library.oe_run_program, words.buffer_info()[0]
        stop_torch_threads()
        with timer:
            error = run(program.address, arena.address, threads, at, len(sizes))
        if error:
            raise StepError(error.decode())
