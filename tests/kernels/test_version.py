"""The kernel version changes with a backend's code, and with nothing else."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from kogtune.kernels import compiler, version
from kogtune.kernels.vendor import HOPPER
from kogtune.kernels.version import code_digest, kernel_digest, kernel_sources

# It has the syntax that Python 3.11, 3.12 and 3.13 tokenise, parse or dump differently.
SAMPLE = '''
class Ring(Base):
    async def fill(self, a, /, *rest, scope=None, flag) -> "Ring":
        text = f"ld.{scope!r:>{a}} {{" "$0" f"""}}; {f"sleep {a:,};" if a else ""}\\n\\u00b5s {a=}"""
        return {**rest, 1: [b"x", 1.5e3, ..., None][::2]}, u"text", lambda: (yield)
'''
IR = 'define void @wait() {\n  call void asm "s_nop 0; s_nop 1", ""()\n}\n'


@pytest.fixture
def digest(tmp_path):
    def of(files):
        for name, text in files.items():
            (tmp_path / name).write_text(text)
        return code_digest(tmp_path / name for name in files)

    return of


@pytest.fixture
def edited(tmp_path):
    def copy_with(name, addition):
        folder = shutil.copytree(Path(version.__file__).parent, tmp_path / "kernels")
        (folder / name).write_text((folder / name).read_text() + addition)
        return folder

    return copy_with


def test_the_digest_is_the_same_on_every_python(digest):
    assert digest({"sample.py": SAMPLE, "sample.ll": IR}) == "93434fa2bd1a0f56"


def test_comments_docstrings_formatting_imports_and_file_names_are_ignored(digest):
    before = {"a.py": "from x import y\ndef f(a, b):\n    return y(a, 'b')\n", "b.py": "def g(): ...", "c.ll": IR}
    after = {
        "__init__.py": '"""A package."""',
        "c.py": 'def g():\n    """Do nothing."""',
        "d.py": '"""Text."""\nfrom z import y\ndef f(\n  a, b,\n):\n  """Text."""\n  return (y(a, "b"))  # why',
        "a.ll": "; why\n" + IR.replace("{\n", "{  ; why\n\n    "),
    }
    assert digest(before) == digest(after)


@pytest.mark.parametrize(
    ("name", "before", "after"),
    [
        ("a.py", "x = 1", "x = 1.0"),
        ("a.py", "x = '1'", "x = 1"),
        ("a.py", "x = a[1:]", "x = a[:1]"),
        ("a.py", "x: constexpr = 1", "x: tensor = 1"),
        ("a.py", "x = f'ld {a}'", "x = f'ld  {a}'"),
        ("a.py", "if a:\n  f()\n  g()", "if a:\n  f()\ng()"),
        ("a.ll", IR, IR.replace("s_nop 1", "s_nop 2")),
    ],
)
def test_a_change_of_code_changes_the_digest(digest, name, before, after):
    assert digest({name: before}) != digest({name: after})


@pytest.mark.parametrize(
    ("name", "stale"),
    [
        ("hopper/ring.py", {"hopper"}),
        ("portable/tiles.py", {"portable"}),
        ("amdgpu.ll", {"portable"}),
        ("common/ops/gemv.py", {"hopper", "portable"}),
        ("layer.py", {"hopper", "portable"}),
    ],
)
def test_an_edit_changes_only_the_kernels_that_use_the_file(edited, name, stale):
    folder = edited(name, "x = 1\n")
    assert {it for it in ("hopper", "portable") if kernel_digest(it, folder) != kernel_digest(it)} == stale


def test_tritons_cache_sees_an_edit_that_the_version_ignores(edited, monkeypatch):
    before, folder = HOPPER.cache_key, edited("plan.py", "from math import floor as ceil_div\n")
    monkeypatch.setattr(compiler, "kernel_sources", lambda: kernel_sources(folder))
    monkeypatch.setattr(compiler, "_source_hash", compiler._source_hash.__wrapped__)
    assert HOPPER.cache_key != before


def test_the_digests_need_neither_torch_nor_triton():
    script = (
        "import sys; from kogtune.fleet.vetting import _digest; _digest('hopper'), _digest('torch');"
        "assert not {'torch', 'triton'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
