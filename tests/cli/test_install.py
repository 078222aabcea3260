"""Installs as a user does, outside the checkout. It needs pip's index."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.exhaustive


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def repository(tmp_path):
    """The working tree as one commit, so that no build product of the checkout can stand in for a file."""
    copy = tmp_path / "repository"
    for name in run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split(
        "\0"
    ):
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    run("git", "init", cwd=copy)
    run("git", "add", ".", cwd=copy)
    run("git", "-c", "user.name=test", "-c", "user.email=", "commit", "-m", "All", cwd=copy)
    return copy


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_outside_the_checkout_is_whole_and_runs_a_sample(repository, tmp_path, source):
    run(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    pip, bwgen = (tmp_path / "venv" / "bin" / name for name in ("pip", "bwgen"))
    requirement = f"git+{repository.as_uri()}"
    if source == "wheel":
        run(pip, "wheel", "--no-deps", repository, cwd=tmp_path)
        (requirement,) = tmp_path.glob("bwgen-*.whl")
    run(pip, "install", "--no-compile", requirement, cwd=tmp_path)
    (package,) = tmp_path.glob("venv/lib/*/site-packages/bwgen")

    for folder in ("bwgen", "grammar", "samples", "templates"):
        installed = package if folder == "bwgen" else package / folder
        files = [path.relative_to(repository / folder) for path in (repository / folder).rglob("*.*")]
        assert [file for file in files if not (installed / file).exists()] == []
    shutil.rmtree(repository)
    assert "match the reference" in run(bwgen, "run", "gemm", cwd=tmp_path)
    assert "_launch(" in run(bwgen, "compile", "gemm", "--emit", "cuda", cwd=tmp_path)
