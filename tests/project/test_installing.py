"""Installed outside the checkout, `headrace serve` answers."""

import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from support.checkpoints import COUNTING, GPT2
from support.serving import Server

ROOT = Path(__file__).parents[2]


def wheel(folder):
    subprocess.run([sys.executable, "-m", "build", "--outdir", folder, ROOT], check=True)  # by way of the sdist
    return next(folder.glob("*.whl"))


def git_url(folder):
    return f"git+{ROOT.as_uri()}"


@pytest.mark.slow
@pytest.mark.parametrize("source", [wheel, git_url])
def test_an_installed_copy_serves(tmp_path, source):
    environment = tmp_path / "venv"
    subprocess.run([sys.executable, "-m", "venv", environment], check=True)
    subprocess.run([environment / "bin/pip", "install", "--no-deps", source(tmp_path)], check=True)
    # Borrows the dependencies, which take gigabytes. That folder's .pth files, which name the checkout, go unread.
    (packages,) = environment.glob("lib/python*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    where = [environment / "bin/python", "-c", "import headrace; print(headrace.__file__)"]
    assert subprocess.check_output(where, text=True, cwd=tmp_path).startswith(str(packages))
    with Server(GPT2, "--dialects=native", program=[str(environment / "bin/headrace")]) as server:
        assert server.generate(text_input=COUNTING, max_tokens=2)["text_output"] == " 5,"
