"""The part of Zig's C++ library that TVM's runtime uses.

Zig would compile all of it, optimised and file by file, which takes longer than the runtime does.
"""

from pathlib import Path

from farm.toolchains.toolchain import Unit

_FLAGS = ("-std=c++23", "-fvisibility=hidden", "-D_LIBCPP_BUILDING_LIBRARY")
# Each group is one translation unit, so that the headers are parsed once.
_LIBCXX = (
    "locale ios ios.instantiations iostream ostream fstream",
    # memory.cpp changes what its headers define, so it comes first.
    "memory call_once chrono condition_variable exception functional future hash mutex "
    "new_helpers optional random stdexcept system_error thread variant vector verbose_abort",
    # These redefine classes of the headers.
    "condition_variable_destructor",
    "mutex_destructor",
    "error_category",
)
_LIBCXXABI = (
    "abort_message cxa_aux_runtime cxa_default_handlers cxa_exception cxa_exception_storage "
    "cxa_guard cxa_handlers cxa_personality cxa_thread_atexit cxa_virtual fallback_malloc "
    "private_typeinfo stdlib_exception stdlib_new_delete stdlib_stdexcept stdlib_typeinfo"
)


def library_units(zig_folder: Path) -> list[Unit]:
    libcxx, abi = zig_folder / "lib/libcxx", zig_folder / "lib/libcxxabi"
    flags = (*_FLAGS, f"-I{libcxx}/src", f"-I{libcxx}/libc", "-DLIBCXX_BUILDING_LIBCXXABI")
    abi_flags = (*flags, "-D_LIBCXXABI_BUILDING_LIBRARY", "-DLIBCXXABI_NON_DEMANGLING_TERMINATE")
    return [
        # Whole files pass through strings, which are filled a byte at a time unless optimised.
        _unit(libcxx, "string", flags, optimised=True),
        *(_unit(libcxx, names, flags) for names in _LIBCXX),
        _unit(abi, _LIBCXXABI, abi_flags),
    ]


def _unit(library: Path, names: str, flags: tuple[str, ...], optimised: bool = False) -> Unit:
    *others, last = (library / "src" / f"{name}.cpp" for name in names.split())
    includes = (word for path in others for word in ("-include", str(path)))
    return Unit(last, (*flags, *includes), optimised)
