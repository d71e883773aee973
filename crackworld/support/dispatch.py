"""Numba's dispatcher, changed to compile less. Numba has no public switch for any of this.

- A kernel that another kernel calls is only translated to LLVM code there. Numba would also wrap it
  for Python, optimise it and make machine code, and then do the last two again in every caller.
  The same goes for Numba's own functions, such as `np.zeros`.
- Parts and wrappers are only tidied before they are linked, where Numba would optimise them.
- Operators on numbers are typed once, and passes for features that we do not use are left out.
- Literals, 32-bit integers and read-only arrays get the same code as other integers and arrays.
- Named tuples of arrays are passed as a `Reference`.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, cached_property
from inspect import iscode
from types import BuiltinFunctionType
from typing import Any

import llvmlite.binding as llvm
from numba import types
from numba.core import caching, codegen, compiler, config, typed_passes, untyped_passes
from numba.core.compiler_lock import global_compiler_lock
from numba.core.dispatcher import OmittedArg
from numba.core.registry import CPUDispatcher, cpu_target

from crackworld.support.kernel_cache import KernelCache
from crackworld.support.references import referred

_NEW_PASSES = hasattr(codegen.CPUCodegen, "_pass_builder")
"""Whether Numba uses LLVM's new pass manager. If not, its own passes are kept."""
_SIGNATURES: dict[Any, Any] = {}


def _writable(kind: Any) -> Any:
    """A Numba type, with each array in it writable."""
    if isinstance(kind, types.Array):
        return kind.copy(readonly=False)
    if isinstance(kind, types.BaseTuple):
        cls = getattr(kind, "instance_class", None)
        return types.BaseTuple.from_types([_writable(item) for item in kind], cls)
    return kind


def _widened(kind: Any) -> Any:
    return types.int64 if kind == types.int32 else types.unliteral(kind)


class Kernel(CPUDispatcher):
    """A compiled function as Python calls it. Other kernels call its `part`."""

    as_written = False

    def __init__(self, function: Any, options: dict[str, Any]) -> None:
        super().__init__(function, {}, {"nopython": True, **options}, _Compiler)
        self._cache, self._served = KernelCache(self), set[Any]()

    @cached_property
    def part(self) -> Any:
        options = self.targetoptions | {"no_cpython_wrapper": True}
        part = _Part(self.py_func, targetoptions=options, pipeline_class=_PartCompiler)
        part._cache = KernelCache(part, _PartCache)
        return part

    @property
    def _numba_type_(self) -> Any:
        return self.part._numba_type_

    def compile(self, signature: Any) -> Any:
        library = _AsWrittenLibrary if self.as_written else _Library
        with global_compiler_lock, _quicker_numba(library):
            return super().compile(signature)

    def _compile_for_args(self, *arguments: Any) -> Any:
        given = tuple(
            types.Omitted(a.value) if isinstance(a, OmittedArg) else self.typeof_pyval(a)
            for a in arguments
        )
        with global_compiler_lock:
            code = self.compile(tuple(referred(_writable(kind)) for kind in given))
            if given not in self._served and given not in self.overloads:
                self._served.add(given)
                self._insert([kind._code for kind in given], code, False)
        return code


class _Part(CPUDispatcher):
    """A function that exists only as LLVM code, for its callers to link in."""

    def get_call_template(self, args: Any, kws: Any) -> Any:
        named = {name: _widened(kind) for name, kind in kws.items()}
        return super().get_call_template(tuple(map(_widened, args)), named)

    def add_overload(self, result: Any) -> None:
        self.overloads[tuple(result.signature.args)] = result


class _Library(codegen.JITCodeLibrary):
    """The LLVM code of a kernel, or of one of Numba's functions that a kernel calls."""

    _for_python = _only_tidied = False

    def add_ir_module(self, module: Any) -> None:
        self._for_python |= module.name == "wrapper"
        if module.name != "cfunc_wrapper":
            super().add_ir_module(module)

    def _optimize_functions(self, module: Any) -> None:
        if not (_NEW_PASSES and (self._only_tidied or module.name == "wrapper")):
            return super()._optimize_functions(module)
        module.data_layout = self.codegen._data_layout
        for function in _defined(module):
            passes = llvm.create_new_function_pass_manager()
            passes.add_sroa_pass()
            passes.add_simplify_cfg_pass()
            passes.add_instruction_combine_pass()
            passes.add_simplify_cfg_pass()
            passes.add_refprune_pass()
            passes.run(function, self.codegen._pass_builder())

    def _optimize_final_module(self) -> None:
        if self._for_python:
            return super()._optimize_final_module()
        self._finalized = True
        self._shared_module = self._get_module_for_linking().clone()
        for function in _defined(self._final_module):
            function.linkage = "available_externally"  # so no machine code is made for it


class _AsWrittenLibrary(_Library):
    _only_tidied = True

    def _optimize_final_module(self) -> None:
        if not (self._for_python and _NEW_PASSES):
            return super()._optimize_final_module()
        tuning = llvm.create_pipeline_tuning_options(config.OPT)
        tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_unrolling = False
        builder = llvm.create_pass_builder(self.codegen._tm, tuning)
        passes = builder.getModulePassManager()
        passes.add_refprune_pass()
        passes.run(self._final_module, builder)


def _defined(module: Any) -> list[Any]:
    return [function for function in module.functions if not function.is_declaration]


@cache
def _size_of(kind: Any) -> int:
    return int(kind.get_abi_size(cpu_target.target_context.target_data))


@contextmanager
def _quicker_numba(library: type[_Library]) -> Iterator[None]:
    """Change Numba's shared contexts, but only while we hold its lock."""
    target, typing = cpu_target.target_context, cpu_target.typing_context
    target.refresh()  # the first time, this makes Numba's runtime, which needs machine code
    generator, resolve, collecting = target.codegen(), typing.resolve_function_type, gc.isenabled()

    def remembered(function: Any, arguments: Any, named: Any) -> Any:
        if named or not isinstance(function, types.Function | BuiltinFunctionType):
            return resolve(function, arguments, named)
        if found := _SIGNATURES.get((function, *arguments)):
            return found
        found = resolve(function, arguments, named)
        # Code that returns an array differs with reference counting, so it cannot be shared.
        if found and isinstance(found.return_type, types.Number | types.Boolean | types.NoneType):
            _SIGNATURES[function, *arguments] = found
        return found

    gc.disable()  # it would search Numba's many objects again and again
    generator._library_class, typing.resolve_function_type = library, remembered
    target.get_abi_sizeof = _size_of
    try:
        yield
    finally:
        del generator._library_class, typing.resolve_function_type, target.get_abi_sizeof
        if collecting:
            if not gc.get_freeze_count():  # this leaves them to the next full collection
                gc.freeze()
                gc.unfreeze()
            gc.enable()


class _Compiler(compiler.Compiler):
    def define_pipelines(self) -> Any:
        (pipeline,) = super().define_pipelines()
        unused: list[Any] = [typed_passes.NopythonRewrites]  # it fuses operations on whole arrays
        if not any(map(iscode, self.state.func_id.code.co_consts)):
            unused.append(untyped_passes.InlineClosureLikes)
        pipeline.passes = [one for one in pipeline.passes if one[0] not in unused]
        return [pipeline]


class _PartLibrary(_Library):
    _only_tidied = True

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalize_dynamic_globals()
        self._finalized = True


def _linkable(context: Any, library: Any, description: Any, signature: Any) -> Any:
    """A part as Numba's result of compiling. Its entry point is only a key for callers."""
    return compiler.compile_result(
        target_context=context, library=library, fndesc=description, signature=signature,
        entry_point=description, objectmode=False, lifted=(),
    )  # fmt: skip


class _PartCompiler(_Compiler):
    def compile_extra(self, function: Any) -> Any:
        context = self.state.targetctx
        library = self.state.library = _PartLibrary(context.codegen(), function.__qualname__)
        self.state.flags.no_compile = True
        found = super().compile_extra(function)
        context.insert_user_function(found.fndesc, found.fndesc, [library])
        return _linkable(context, library, found.fndesc, found.signature)


class _PartFiles(caching.CompileResultCacheImpl):
    def reduce(self, result: Any) -> Any:
        result.fndesc.typemap = result.fndesc.calltypes = None
        return (
            result.library._get_module_for_linking().as_bitcode(),
            result.fndesc,
            result.signature,
        )

    def rebuild(self, context: Any, stored: Any) -> Any:
        code, description, signature = stored
        library = _PartLibrary(context.codegen(), description.qualname)
        library._shared_module, library._finalized = llvm.parse_bitcode(code), True
        return _linkable(context, library, description, signature)


class _PartCache(caching.FunctionCache):
    _impl_class = _PartFiles
