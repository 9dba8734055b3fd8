"""Computes the digests of source code with which backend versions start. A tuning is stale once its digest changes.

This module imports neither torch nor Triton, so that `kogtune import` starts quickly.
"""

import ast
import hashlib
import re
from collections.abc import Iterable
from functools import cache
from pathlib import Path

_KERNELS = Path(__file__).parent
_NOT_USED_BY = {"hopper": ("portable/**/*.py", "*.ll"), "portable": ("hopper/**/*.py",)}
_IGNORED_FIELDS = "ctx", "kind", "type_comment"
_LLVM_TOKEN = re.compile(r'"[^"]*"|;.*|\w+|\S')  # a string, a comment, a word or a symbol


def kernel_sources(folder: Path = _KERNELS) -> list[Path]:
    """Return the source files of both monokernels."""
    return sorted(path for pattern in ("*.py", "*.ll") for path in folder.rglob(pattern))


@cache
def kernel_digest(backend: str, folder: Path = _KERNELS) -> str:
    """Return the digest of one monokernel's code: all of `kernels/` except what only the other kernel uses."""
    unused = {path for pattern in _NOT_USED_BY[backend] for path in folder.glob(pattern)}
    return code_digest(path for path in kernel_sources(folder) if path not in unused)


def code_digest(paths: Iterable[Path]) -> str:
    """Return a digest of Python and LLVM IR files that is the same on every version of Python.

    It ignores comments, docstrings, formatting, import statements, and the files' names and order.
    """
    codes = ((_llvm_code if path.suffix == ".ll" else _python_code)(path.read_text("utf-8")) for path in paths)
    return hashlib.sha256("\n".join(sorted(filter(None, codes))).encode()).hexdigest()[:16]


def _llvm_code(source: str) -> str:
    return " ".join(token for token in _LLVM_TOKEN.findall(source) if not token.startswith(";"))


@cache  # the two kernels share most of their files
def _python_code(source: str) -> str:
    return _serialise(ast.parse(source).body)


def _serialise(node: object) -> str:
    """Write out a syntax tree. `ast.dump` won't do, because its output differs between versions of Python."""
    if isinstance(node, list):
        return ",".join(_serialise(item) for item in node if not _is_ignored(item))
    if not isinstance(node, ast.AST):
        return ascii(node)
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if isinstance(node, ast.JoinedStr):  # Python 3.12 cuts an f-string's text into other pieces, some of them empty
        pieces = (str(it.value) if isinstance(it, ast.Constant) else f"\0{_serialise(it)}\0" for it in node.values)
        return f"f{''.join(pieces)!a}"
    # Empty fields are left out, so a field that a later Python adds changes nothing until the source uses it.
    fields = ((name, value) for name, value in ast.iter_fields(node) if name not in _IGNORED_FIELDS)
    written = (f"{name}={text};" for name, value in fields if value is not None and (text := _serialise(value)))
    return f"{type(node).__name__}({''.join(written)})"


def _is_ignored(node: object) -> bool:
    """Return whether this is an import, a docstring, or the `...` or `pass` that a docstring can replace."""
    is_literal = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    return is_literal or isinstance(node, ast.Import | ast.ImportFrom | ast.Pass)
