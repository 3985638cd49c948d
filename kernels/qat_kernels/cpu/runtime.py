"""Compiling a kernel for this machine, and running it on torch's thread pool.

A pool of our own would compete with torch's workers, which spin for a while after each operator.
"""

import itertools
import os
import threading
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from llvmlite import binding as llvm
from llvmlite import ir

from qat_kernels import compat
from qat_kernels.cpu.vectors import BUILDER, I64, Pointer, Value, loop

_parallel_for = compat.torch_parallel_for()
_numbers = itertools.count()
_compiling = threading.Lock()
_forked = False


def _note_fork() -> None:
    global _forked
    _forked = True
    _compiling.release()


# A child must not be born while another thread is inside LLVM.
os.register_at_fork(
    before=_compiling.acquire, after_in_parent=_compiling.release, after_in_child=_note_fork
)


def threads() -> int:
    """Torch's thread count, or one in a forked child, where OpenMP's pool would hang."""
    return 1 if _forked else torch.get_num_threads()


class Kernel:
    """A compiled function of a task's number and a job, which is a string of int64 fields.

    Args:
        emit: Emits the code of one task. It takes that number, and then each part of the job.
        parts: The named tuples whose fields make up the job, in order.
    """

    def __init__(self, emit: Callable[..., None], *parts: Any) -> None:
        module = ir.Module()
        signature = ir.FunctionType(ir.VoidType(), [I64, I64, ir.PointerType()])
        function = ir.Function(module, signature, f"kernel_{next(_numbers)}")
        builder = ir.IRBuilder(function.append_basic_block())
        body = builder.append_basic_block()
        builder.branch(body)  # the entry block is kept for the stack's buffers
        builder.position_at_end(body)
        token = BUILDER.set(builder)
        try:
            begin, end, job = function.args
            fields = (Pointer(job, I64)[i] for i in range(sum(len(p._fields) for p in parts)))
            arguments = [part(*[next(fields) for _ in part._fields]) for part in parts]
            for task in loop(Value(begin), Value(end)):
                emit(task, *arguments)
            builder.ret_void()
        finally:
            BUILDER.reset(token)
        self._address = _compile(str(module), function.name)

    def run(self, job: bytes, tasks: int, grain: int) -> None:
        """Carry out each of `tasks`. A thread takes at least `grain` of them."""
        if _parallel_for(0, tasks, tasks if _forked else grain, self._address, job):
            raise RuntimeError("torch could not run the kernel on its thread pool")


@cache
def processor() -> tuple[str, str]:
    """This machine's processor and its features, by LLVM's names."""
    return llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()


def converts_fp16() -> bool:
    """Whether the processor does. LLVM would otherwise call a library that may not be loaded."""
    return has_feature("f16c") or has_feature("neon")


def has_feature(name: str) -> bool:
    return f"+{name}" in processor()[1].split(",")


def _compile(source: str, name: str) -> int:
    """The address of the function `name`. Its code, a few kilobytes, is never freed."""
    machine = _target_machine(*processor())
    with _compiling, llvm.create_context() as scope, llvm.parse_assembly(source, scope) as module:
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        # The code is vectorised and unrolled already. LLVM's whole pipeline would double the wait.
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_aggressive_dce_pass()
        passes.add_instruction_combine_pass()
        passes.add_loop_rotate_pass()
        passes.add_simplify_cfg_pass()
        passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
        _linker().add_object_file(llvm.ObjectFileRef.from_data(machine.emit_object(module)))
        _linker().finalize_object()
        return int(_linker().get_function_address(name))


@cache
def _target_machine(name: str, features: str) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(name, features, opt=2, jit=True)


@cache
def _linker() -> Any:
    # An engine takes over the machine that it is given, so this one is not the cached one.
    machine = _target_machine.__wrapped__(*processor())
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
