"""Which kernel runs, and what the user is told."""

import logging
import platform
from pathlib import Path

import pytest
import torch

from lorapass.errors import PlanError
from lorapass.notices import notice
from lorapass.runtime.kernels import abi, choice, kernel_for, library

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def fresh_choice(monkeypatch, caplog):
    def forget():
        for cached in (choice._choose, choice.native_kernels, notice):
            cached.cache_clear()

    monkeypatch.delenv("LORAPASS_KERNEL", raising=False)
    caplog.set_level(logging.WARNING, "lorapass")
    forget()
    yield
    forget()


@pytest.mark.skipif(platform.system() != "Linux", reason="reads /proc")
def test_the_default_is_the_widest_path_that_linux_reports(caplog):
    flags = set(Path("/proc/cpuinfo").read_text().split())
    avx2 = {"avx2", "fma", "f16c"}
    avx512 = avx2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl"}
    vnni = avx512 | {"avx512_vnni"}
    needs = {
        "avx512bf16": vnni | {"avx512_bf16"},
        "avx512vnni": vnni,
        "avx512": avx512,
        "avx2": avx2,
    }
    expected = [name for name, needed in needs.items() if needed <= flags] + ["portable"]
    assert list(choice.native_kernels()) == expected
    assert kernel_for(CPU).name == expected[0]
    assert (kernel_for(CPU).fastest_arithmetic == torch.bfloat16) == ("avx512bf16" in expected)
    assert not caplog.text


@pytest.mark.skipif(platform.system() != "Linux", reason="reads /proc")
def test_the_library_brings_no_second_openmp_runtime():
    kernel_for(CPU)
    mapped = {Path(line.split()[-1]) for line in Path("/proc/self/maps").read_text().splitlines()}
    assert len([file for file in mapped if file.name.startswith(("libgomp.", "libomp."))]) == 1


def test_the_variable_is_read_at_each_call(monkeypatch):
    for name in ("portable", "pytorch", "portable"):
        monkeypatch.setenv("LORAPASS_KERNEL", name)
        assert kernel_for(CPU).name == name


def test_an_unknown_name_is_refused(monkeypatch):
    monkeypatch.setenv("LORAPASS_KERNEL", "avx-2")
    with pytest.raises(PlanError, match=r"LORAPASS_KERNEL='avx-2'.*Did you mean 'avx2'"):
        kernel_for(CPU)


def test_a_path_that_the_cpu_lacks_is_refused(monkeypatch):
    only_portable = {"portable": choice.native_kernels()["portable"]}
    monkeypatch.setenv("LORAPASS_KERNEL", "avx512")
    with monkeypatch.context() as patch:
        patch.setattr(choice, "native_kernels", lambda: only_portable)
        with pytest.raises(PlanError, match=r"'avx512' is not available.*portable, pytorch"):
            kernel_for(CPU)


def test_other_devices_get_pytorch_with_a_notice(caplog):
    assert kernel_for(torch.device("xpu")).name == "pytorch"
    assert "no native kernel for xpu" in caplog.text


@pytest.fixture(params=["is not in", "does not load", "is stale"])
def fault(request, monkeypatch, tmp_path):
    if request.param == "is not in":
        monkeypatch.setattr(library, "FILE_NAME", "absent.so")
    elif request.param == "does not load":
        (tmp_path / "broken.so").write_text("no library")
        monkeypatch.setattr(choice, "find_library", lambda: tmp_path / "broken.so")
    else:
        monkeypatch.setattr(abi, "VERSION", abi.VERSION + 1)
    return request.param


def test_an_unusable_library_gives_pytorch_with_the_reason_and_remedy(fault, caplog):
    assert kernel_for(CPU).name == "pytorch"
    for words in ("NO NATIVE KERNEL", fault, "reinstall"):
        assert words in caplog.text


def test_a_forced_path_never_falls_back(fault, monkeypatch):
    monkeypatch.setenv("LORAPASS_KERNEL", "portable")
    with pytest.raises(PlanError, match=f"'portable' needs the native kernel.*{fault}"):
        kernel_for(CPU)
