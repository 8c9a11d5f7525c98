"""Users' text in C: identifiers and string literals."""

from __future__ import annotations

import ctypes
import re
import subprocess
import tempfile
from collections.abc import Iterable
from pathlib import Path

from fusee.backends.c import compiler
from fusee.ir.errors import CompilerError

# C's and C++'s keywords, and the macros and types that standard headers or compilers define.
_RESERVED = frozenset(
    """alignas alignof and and_eq asm assert auto bitand bitor bool break case catch char class co_await co_return
    co_yield compl complex concept const const_cast consteval constexpr constinit continue decltype default delete do
    double dynamic_cast else enum errno explicit export extern false float for friend goto i386 if imaginary inline int
    linux long main mutable namespace new noexcept not not_eq nullptr operator or or_eq private protected public
    register reinterpret_cast requires restrict return short signed sizeof static static_assert static_cast stderr
    stdin stdout struct switch template this thread_local throw true try typedef typeid typename typeof union unix
    unsigned using virtual void volatile while xor xor_eq EOF I INFINITY NAN NULL""".split()
)
_NOT_IN_SHARED_LIBRARY = ("alloca", "at_quick_exit", "atexit", "pthread_atfork")  # C's, but dlsym can't find them


def _is_reserved(name: str) -> bool:
    return name in _RESERVED or name.endswith(("_t", "_MAX", "_MIN", "_WIDTH")) or name.lower().startswith("fz_")


def check_function_name(name: object) -> None:
    if not isinstance(name, str):
        raise TypeError(f"name must be a str, not {type(name).__name__}")
    if not re.fullmatch("[A-Za-z][A-Za-z0-9_]*", name):
        raise ValueError(f"name {name!r} isn't a C identifier. Use an ASCII letter, then letters, digits and _.")
    if _is_reserved(name) or name in _NOT_IN_SHARED_LIBRARY or hasattr(ctypes.CDLL(None), name):
        raise _taken(name)


def check_against_headers(name: str, source: str) -> None:
    """Refuses a macro, a type or a header that `source` includes. Only a compiler knows them, if there is one."""
    includes = re.findall(r"(?m)^#include <.+>", source)
    if not _can_declare(name, includes) and _can_declare("fz_free_name", includes):
        raise _taken(name)


def _can_declare(name: str, includes: list[str]) -> bool:
    lines = ["#define _GNU_SOURCE 1", *includes, "struct fz_unique;"]
    for each in (name, f"{name}_error"):
        lines += [f"#ifdef {each}", "#error", "#endif", f"void {each}(struct fz_unique *);"]
    with tempfile.TemporaryDirectory(prefix="fusee-") as folder:
        Path(folder, f"{name}.h").write_text("#error\n")  # it would hide a system header of the same name
        try:
            words = [*compiler.command(), "-fsyntax-only", f"-I{folder}", "-x", "c", "-"]
            return not subprocess.run(words, input="\n".join(lines).encode(), capture_output=True).returncode
        except (CompilerError, OSError):
            return False


def _taken(name: str) -> ValueError:
    return ValueError(f"name {name!r} is taken by C, its library or the exported file itself. Choose another.")


def parameter_names(labels: Iterable[str]) -> list[str]:
    """A distinct identifier like each label."""
    names: dict[str, None] = {}
    for label in labels:
        name = re.sub("[^A-Za-z0-9]+", "_", label).strip("_")
        name = name if name[:1].isalpha() and not name.lower().startswith("fz_") else f"argument_{name}"
        name += "_" * (len(name) > 1 and name.isupper())  # or it might be a macro
        while name in names or _is_reserved(name):
            name += "_"
        names[name] = None
    return list(names)


def string_literal(text: str) -> str:
    """`text` in UTF-8. A question mark is escaped too, since two of them may start a trigraph."""
    encoded = text.encode(errors="backslashreplace")
    return '"' + "".join(chr(b) if 32 <= b < 127 and b not in b'"\\?' else f"\\{b:03o}" for b in encoded) + '"'
