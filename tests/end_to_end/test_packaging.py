"""The package installs outside the checkout, with its native kernel or with a notice.

Builds use this environment's build backend and dependencies, so nothing is downloaded.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from lorapass.runtime.kernels.cpu.abi import PATHS
from lorapass.runtime.kernels.select import native_path

ROOT = Path(__file__).resolve().parents[2]
SOURCES = ("lorapass", "passes", "runtime", "CMakeLists.txt", "pyproject.toml")
SOURCES += ("README.md", "LICENSE", ".gitignore")
# One slow test compiles every path. The other installs save that time.
ONLY_PORTABLE = " ".join(f"-DCOMPILES_{path}=OFF" for path in PATHS if path != "portable")

PROBE = """
import json, torch
import lorapass.passes
from lorapass.runtime.quant.dense import Dense
from lorapass.runtime.kernels import KernelArgs, kernel_for

kernel = kernel_for(torch.device("cpu"))
x, weight, y = torch.randn(20, 40), torch.randn(30, 40), torch.empty(20, 30)
kernel.forward(x, [KernelArgs(weight, Dense(30, 40))], [y], torch.float32)
torch.testing.assert_close(y, x @ weight.T, rtol=1e-4, atol=1e-4)
name = getattr(kernel, "operations", kernel).name
print(json.dumps({"kernel": name, "file": lorapass.passes.__file__}))
"""


def run(*command, cwd=None, **variables):
    inherited = {name: value for name, value in os.environ.items() if name != "LORAPASS_KERNEL"}
    result = subprocess.run(
        list(map(str, command)), cwd=cwd, env=inherited | variables, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def install(source, target, *options, **variables):
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation"]
    run(*pip, "--no-index", "--no-cache-dir", "--target", target, *options, source, **variables)
    return target


def probe(target, cwd=None):
    """Use the installed copy. `-S` keeps this environment's editable install out of sight."""
    packages = [entry for entry in sys.path if entry.endswith(("site-packages", "dist-packages"))]
    path = os.pathsep.join([str(target), *packages])
    result = run(sys.executable, "-S", "-c", PROBE, cwd=cwd or target.parent, PYTHONPATH=path)
    report = json.loads(result.stdout)
    assert Path(report["file"]).is_relative_to(cwd or target)
    return report["kernel"], result.stderr


def check_native_install(target, path):
    kernel, notices = probe(target)
    assert kernel == path
    is_widest = path == native_path("blas").name
    assert "lorapass:" not in notices if is_widest else "this build lacks the" in notices
    top_level = {entry.name for entry in target.iterdir() if entry.suffix != ".dist-info"}
    assert top_level == {"lorapass", "bin"}
    assert not (target / "lorapass/runtime/csrc").exists()
    assets = "lorapass/analysis/views/assets"
    assert {f.name for f in (target / assets).iterdir()} == {
        f.name for f in (ROOT / assets).iterdir()
    }


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A repository of today's sources, committed or not."""
    folder = tmp_path_factory.mktemp("checkout")
    ignore = shutil.ignore_patterns("__pycache__", "*.so")
    for name in SOURCES:
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, folder / name, symlinks=True, ignore=ignore)
        else:
            shutil.copy(ROOT / name, folder)
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    run(*git, "init")
    run(*git, "add", ".")
    run(*git, "commit", "--no-gpg-sign", "--message", "Sources")
    return folder


def install_wheel(checkout, folder, **variables):
    # With no options, `build` makes an sdist and then the wheel from that.
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, checkout]
    run(*build, cwd=folder, **variables)
    (wheel,) = folder.glob("*.whl")
    return install(wheel, folder / "site")


@pytest.fixture(scope="module")
def wheel_install(checkout, tmp_path_factory):
    return install_wheel(checkout, tmp_path_factory.mktemp("wheel"), CMAKE_ARGS=ONLY_PORTABLE)


@pytest.mark.slow
def test_a_wheel_has_the_native_kernel(wheel_install):
    check_native_install(wheel_install, "portable")


@pytest.mark.slow
def test_a_wheel_has_the_widest_path(checkout, tmp_path):
    check_native_install(install_wheel(checkout, tmp_path), native_path("blas").name)


@pytest.mark.slow
def test_sources_that_hide_an_install_are_reported(wheel_install, checkout):
    kernel, notices = probe(wheel_install, cwd=checkout)
    assert kernel == "pytorch"
    assert f"hide the installed copy in {wheel_install}" in notices


@pytest.mark.slow
def test_a_git_url_has_the_native_kernel(checkout, tmp_path):
    target = install(f"git+{checkout.as_uri()}", tmp_path / "site", CMAKE_ARGS=ONLY_PORTABLE)
    check_native_install(target, "portable")


def test_without_a_compiler_or_symbolic_links_it_installs_and_says_so(checkout, tmp_path):
    clone = tmp_path / "clone"
    run("git", "clone", "--config", "core.symlinks=false", checkout, clone)  # as on Windows
    assert (clone / "lorapass/runtime").is_file()
    target = install(clone, tmp_path / "site", CXX=str(tmp_path / "no-compiler"))
    kernel, notices = probe(target)
    assert kernel == "pytorch"
    assert "NO NATIVE KERNEL" in notices
    assert "no C++ compiler" in notices
