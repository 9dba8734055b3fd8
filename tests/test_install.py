"""Tests the package as users get it: built into a wheel, and run from outside the clone."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
SUBPACKAGES = "db", "engine", "kernels", "probes"


@pytest.fixture
def installed(tmp_path):
    """Return a copy of the source, and the folder into which its wheel is installed."""
    source = shutil.copytree(ROOT, tmp_path / "source", ignore=shutil.ignore_patterns(".*", "build", "*.egg-info"))
    site = tmp_path / "site"
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site, source], check=True)
    return source, site


def test_a_wheel_holds_one_package_and_its_data(installed):
    source, site = installed
    expected = {path.relative_to(source / "kogtune") for path in (source / "kogtune").rglob("*.py")}
    expected |= {path.relative_to(source) for folder in SUBPACKAGES for path in (source / folder).rglob("*.py")}
    assert {path.relative_to(site / "kogtune") for path in site.rglob("*.py")} == expected
    page = (path.relative_to(source / "kogtune") for path in (source / "kogtune/server/playground").rglob("*.*"))
    data = "kernels/amdgpu.ll", "db/shipped.parquet", *page
    assert all((site / "kogtune" / name).is_file() for name in data)


@pytest.mark.slow
def test_a_wheel_runs_the_main_job(installed, model, tmp_path):
    _, site = installed

    def run(*arguments):
        command = [site / "bin" / "kogtune", *arguments, "--json"]
        return json.loads(subprocess.check_output(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)}))

    run("tune", model("tiny"), "--trials", "1")
    assert run("bench", model("tiny"), "--runs", "1")["config_source"] == "tuned"


def test_python_in_the_root_of_a_clone_finds_our_folders_and_another_packages_kernels(tmp_path):
    """Python's -S hides the editable install, so imports work as they do after a plain `pip install .`."""
    (tmp_path / "kernels").mkdir()
    (tmp_path / "kernels" / "__init__.py").write_text("from kernels.layer import NAME")
    (tmp_path / "kernels" / "layer.py").write_text("NAME = 'theirs'")
    script = "from kernels import NAME; import kogtune.kernels.dimensions as ours; print(NAME, ours.__file__)"
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "PYTHONSAFEPATH": ""}
    printed = subprocess.check_output([sys.executable, "-S", "-c", script], cwd=ROOT, env=environment, text=True)
    assert printed == f"theirs {ROOT.resolve() / 'kernels' / 'dimensions.py'}\n"
