"""Other builds than the installed one: with a sanitizer, by Clang, for Windows and for Arm."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from lorapass.runtime.kernels.cpu.abi import PATHS, can_run
from lorapass.runtime.kernels.cpu.library import FILE_NAME
from lorapass.runtime.kernels.cpu.processor import preferred_paths, processor_of
from lorapass.runtime.kernels.select import native_kernels, native_path
from tests.runtime.kernels.emulated.plugin import EmulatedLibrary

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[2]
# These are about how a library is built, found and set up, and not about what it computes.
_ABOUT_THE_LIBRARY = ("test_builds", "test_select", "test_binding", "test_tiles", "test_threads")
TESTS = [path for path in sorted(HERE.glob("test_*.py")) if path.stem not in _ABOUT_THE_LIBRARY]
RELEASE = "-DCMAKE_BUILD_TYPE=Release"
CLANG = next(filter(shutil.which, ["clang++", *(f"clang++-{n}" for n in range(25, 11, -1))]), None)
MINGW = "x86_64-w64-mingw32-"
ARM = "aarch64-linux-gnu"
# qemu emulates these two extensions slowly, and no path uses them.
ARM_WITH_BF16 = "max,sve=off,pauth=off"
TOO_LARGE_TO_EMULATE = ("beyond_one_block", "change_only_dx")

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not (shutil.which("g++") and shutil.which("cmake")), reason="needs GCC"),
]


def run(*command, **variables):
    result = subprocess.run(
        list(map(str, command)),
        cwd=ROOT,
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr[-6000:]
    return result.stdout


def build(folder, paths, *options, **variables):
    only = f"-DLORAPASS_PATHS={';'.join(paths)}"
    run("cmake", "-S", ROOT, "-B", folder, only, *options, **variables)
    run("cmake", "--build", folder, "--parallel", 2)
    return folder / FILE_NAME


def check(library, paths, **variables):
    """Run the kernel's tests on those paths of another library."""
    return check_with("other_library", paths, TESTED_LIBRARY=str(library), **variables)


def check_with(plugin, paths, left_out=(), **variables):
    chosen = " and not ".join([f"({' or '.join(paths)})", *left_out])
    report = run(
        *(sys.executable, "-m", "pytest", "-qrpf", "--capture=sys", "-k", chosen),
        *("-p", f"tests.runtime.kernels.{plugin}", *TESTS),
        **variables,
    )
    for path in paths:
        assert re.search(rf"PASSED .*\b{path}\b", report)
    return report


def check_under_address_sanitizer(folder, paths, flags=""):
    library = build(folder, paths, CXX="g++", CXXFLAGS=f"-O1 -g1 -fsanitize=address {flags}")
    # The sanitizer must load first, and needs the C++ library to follow an exception.
    runtimes = [
        run("g++", f"-print-file-name={name}.so").strip() for name in ("libasan", "libstdc++")
    ]
    return check(library, paths, LD_PRELOAD=" ".join(runtimes), ASAN_OPTIONS="detect_leaks=0")


def test_each_path_of_this_cpu(tmp_path):
    check_under_address_sanitizer(tmp_path, list(native_kernels()))


def test_sixteen_emulated_lanes(tmp_path):
    flags = f"-Wno-psabi -iquote {HERE / 'wide'}"
    report = check_under_address_sanitizer(tmp_path, ["portable"], flags)
    # The real portable path has no int16.
    assert re.search(r"PASSED .*test_int16", report)
    assert re.search(r"PASSED .*test_int8", report)


@pytest.mark.skipif(not CLANG, reason="needs Clang")
def test_clang(tmp_path):
    paths = [native_path("blas").name]
    check(build(tmp_path, paths, RELEASE, CXX=CLANG), paths)


@pytest.mark.skipif(not shutil.which(f"{MINGW}g++-posix"), reason="needs MinGW-w64")
def test_mingw_needs_no_dll_of_its_own_and_no_aligned_stack(tmp_path):
    system = "-DCMAKE_SYSTEM_NAME=Windows", "-DCMAKE_SYSTEM_PROCESSOR=AMD64"
    library = build(tmp_path, ["avx2"], RELEASE, *system, CXX=f"{MINGW}g++-posix")
    listing = run(f"{MINGW}objdump", "--private-headers", "--disassemble", library)
    assert set(re.findall(r"DLL Name: (\S+)", listing)) == {"KERNEL32.dll", "msvcrt.dll"}
    assert re.search(r"\] lorapass_linear_forward", listing)
    assert set(re.findall(r"(vmov(?:[au]p|dq)\w+) +%ymm.*\(%rsp\)", listing)) == {
        "vmovups",
        "vmovdqu",
    }


@pytest.fixture(scope="module")
def arm_server(tmp_path_factory):
    """For one of qemu's CPUs, the command that serves a build for Arm."""
    if not (shutil.which(f"{ARM}-g++") and shutil.which("qemu-aarch64")):
        pytest.skip(f"needs {ARM}-g++ and qemu-aarch64")
    folder = tmp_path_factory.mktemp("arm")
    system = "-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_SYSTEM_PROCESSOR=aarch64"
    library = build(folder, ["neon", "neonbf16"], RELEASE, *system, CXX=f"{ARM}-g++")
    server = folder / "server"
    flags = "-std=c++17", "-O2", "-pthread", "-rdynamic"
    run(f"{ARM}-g++", *flags, HERE / "emulated/server.cpp", "-o", server)
    return lambda cpu: ["qemu-aarch64", "-L", f"/usr/{ARM}", "-cpu", cpu, str(server), str(library)]


@pytest.mark.parametrize(
    ("cpu", "paths"),
    [
        ("cortex-a72", ["portable"]),
        ("neoverse-n1", ["neon", "portable"]),
        (ARM_WITH_BF16, ["neonbf16", "neon", "portable"]),
    ],
)
def test_an_arm_cpu_gets_the_paths_that_it_can_run(arm_server, cpu, paths):
    library = EmulatedLibrary(arm_server(cpu))
    assert preferred_paths(processor_of(library)) == paths
    assert [path for path in PATHS if can_run(library, path)] == paths


@pytest.mark.parametrize(("cpu", "path"), [("neoverse-n1", "neon"), (ARM_WITH_BF16, "neonbf16")])
def test_arm_under_qemu(arm_server, cpu, path):
    # No path there has int16, and its tests would only repeat those of fp32.
    left_out = *TOO_LARGE_TO_EMULATE, "torch.int16"
    check_with("emulated.plugin", [path], left_out, EMULATED_SERVER=shlex.join(arm_server(cpu)))
