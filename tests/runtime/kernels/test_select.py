"""Which kernel runs, and what the user is told."""

import functools
import logging
import platform
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from lorapass.errors import PlanError
from lorapass.execution.describe import describe_untimed
from lorapass.notices import forget_notices
from lorapass.runtime.kernels import kernel_for, select
from lorapass.runtime.kernels.cpu import abi, library, matrix_units, threads
from lorapass.runtime.kernels.cpu.processor import (
    Processor,
    features_up_to,
    preferred_paths,
    processor_of,
)

CPU = torch.device("cpu")
INTEL, AMD = "GenuineIntel", "AuthenticAMD"


@pytest.fixture(autouse=True)
def fresh_choice(monkeypatch, caplog):
    def forget():
        forget_notices()
        for cached in (select._choose, select.native_kernels, select._library):
            cached.cache_clear()

    monkeypatch.delenv("LORAPASS_KERNEL", raising=False)
    caplog.set_level(logging.WARNING, "lorapass")
    forget()
    yield
    forget()


@pytest.mark.skipif(platform.system() != "Linux", reason="reads /proc")
def test_the_processor_is_the_one_that_linux_reports(caplog):
    words = set(Path("/proc/cpuinfo").read_text().split())
    avx2 = {"avx2", "fma", "f16c"}
    avx512 = avx2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl"}
    vnni = avx512 | {"avx512_vnni"}
    bf16 = vnni | {"avx512_bf16"}
    needs = {"avx2": avx2, "avx512": avx512, "avx512vnni": vnni, "avx512bf16": bf16}
    needs["amx"] = bf16 | {"amx_tile", "amx_bf16", "amx_int8"}
    needs |= {"neon": {"asimddp"}, "neonbf16": {"asimddp", "bf16"}}
    found = processor_of(select._library())
    assert found.features == {name for name, needed in needs.items() if needed <= words}
    assert found.vendor in words or "avx2" not in found.features
    assert set(select.native_kernels()) - {"onednn"} == {
        *found.features,
        "portable",
        "amx_emulated",
    }
    assert kernel_for(CPU).name == (
        preferred_paths(found)[0] if "avx2" in found.features else "blas"
    )
    assert not caplog.text


def processor(vendor, best):
    return Processor(vendor, features_up_to(best))


@pytest.mark.parametrize(
    ("vendor", "best", "expected"),
    [
        pytest.param(INTEL, "amx", "onednn avx512vnni avx512 avx2", id="Sapphire Rapids"),
        pytest.param(INTEL, "avx512bf16", "avx512vnni avx512 avx2", id="Cooper Lake"),
        pytest.param(INTEL, "avx512vnni", "avx512vnni avx512 avx2", id="Ice Lake"),
        pytest.param(INTEL, "avx512", "avx512 avx2", id="Skylake"),
        pytest.param(INTEL, "avx2", "avx2", id="Alder Lake"),
        pytest.param(AMD, "amx", "onednn avx512bf16 avx512vnni avx512 avx2", id="AMD with AMX"),
        pytest.param(AMD, "avx512bf16", "avx512bf16 avx512vnni avx512 avx2", id="Zen 5"),
        pytest.param(AMD, "avx2", "avx2", id="Zen 3"),
        pytest.param("", "neonbf16", "neonbf16 neon", id="Graviton 3"),
        pytest.param("", "neon", "neon", id="Apple M1"),
        pytest.param("", None, "", id="Cortex-A72"),
    ],
)
def test_vendor_and_features_give_the_order_of_the_paths(vendor, best, expected):
    assert preferred_paths(processor(vendor, best)) == [*expected.split(), "portable"]


@pytest.fixture
def xeon(monkeypatch):
    """The library of a Xeon with AMX on which all is well. Its kernels are only names."""
    fake = SimpleNamespace(
        missing=set(),
        lorapass_request_tiles=lambda: True,
        lorapass_try_torch=lambda: abi.ON_TILES,
        lorapass_can_run=lambda path, compute_dtype: abi.PATHS[path] not in fake.missing,
    )
    monkeypatch.setattr(select, "_library", functools.cache(lambda: fake))
    pretend_processor(monkeypatch, processor(INTEL, "amx"))
    return fake


def pretend_processor(monkeypatch, found):
    for module in (select, matrix_units):
        monkeypatch.setattr(module, "processor_of", lambda library: found)


def test_with_amx_torch_multiplies_unless_the_tile_path_is_asked_for(xeon, monkeypatch, caplog):
    assert kernel_for(CPU).name == "onednn"
    assert kernel_for(CPU).fastest_dtype == torch.bfloat16
    monkeypatch.setenv("LORAPASS_KERNEL", "amx")
    assert kernel_for(CPU).name == "amx"
    assert not caplog.text


REFUSAL = {"lorapass_request_tiles": lambda: False, "missing": {"amx"}}


@pytest.mark.parametrize(
    ("forced", "changes", "reason"),
    [
        ("", REFUSAL, "operating system"),
        ("amx", REFUSAL, "operating system"),
        ("", {"lorapass_try_torch": lambda: abi.WITHOUT_TILES}, "turned off"),
        ("", {"lorapass_try_torch": lambda: abi.WRONG_PRODUCT}, "wrong product"),
    ],
)
def test_without_the_tiles_the_next_path_runs_with_the_reason(
    xeon, monkeypatch, caplog, forced, changes, reason
):
    vars(xeon).update(changes)
    monkeypatch.setenv("LORAPASS_KERNEL", forced)
    assert kernel_for(CPU).name == "avx512vnni"
    assert "AMX TILES ARE NOT USED" in caplog.text and reason in caplog.text


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize(("missing", "reason"), [("amx", "compiler"), ("onednn", "the brgemm")])
def test_tiles_that_only_torch_can_reach_are_left_to_it(xeon, caplog, missing, reason):
    xeon.missing.add(missing)
    kernel = kernel_for(CPU)
    assert (kernel.name, kernel.operations.name) == ("blas", "avx512vnni")
    assert kernel.fastest_dtype == torch.bfloat16
    assert reason in caplog.text


@pytest.mark.parametrize(
    ("missing", "kernel", "path"),
    [({"avx512"}, "avx2", "avx2"), ({"avx512", "avx2"}, "blas", "portable")],
)
def test_a_path_that_the_compiler_left_out_is_named(
    xeon, monkeypatch, caplog, missing, kernel, path
):
    pretend_processor(monkeypatch, processor(INTEL, "avx512"))
    xeon.missing = missing
    assert kernel_for(CPU).name == kernel
    assert f"lacks the avx512 path that suits this CPU, so {path} takes" in caplog.text


@pytest.mark.parametrize(
    ("has_acl", "path", "dtype"),
    [
        pytest.param(False, "neonbf16", torch.float32, id="Apple M2"),
        pytest.param(True, "neon", torch.float32, id="Graviton 2"),
        pytest.param(True, "neonbf16", torch.bfloat16, id="Graviton 3"),
    ],
)
def test_torch_multiplies_where_ours_was_never_timed(monkeypatch, caplog, has_acl, path, dtype):
    arm = SimpleNamespace(lorapass_can_run=lambda path, compute_dtype: True)
    monkeypatch.setattr(select, "_library", functools.cache(lambda: arm))
    pretend_processor(monkeypatch, processor("", path))
    monkeypatch.setattr(torch.backends.mkldnn, "is_acl_available", lambda: has_acl)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"bf16": path == "neonbf16"})
    kernel = kernel_for(CPU)
    assert (kernel.name, kernel.operations.name) == ("blas", path)
    assert kernel.fastest_dtype == dtype and not caplog.text
    assert "untimed on this CPU" in describe_untimed(CPU)
    monkeypatch.setenv("LORAPASS_KERNEL", path)
    assert kernel_for(CPU).name == path and not describe_untimed(CPU)


def test_torch_multiplies_if_it_cannot_lend_its_threads(monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setattr(threads, "_PARALLEL_FOR", "absent")
        assert kernel_for(CPU).name == "blas"
    threads.connect_threads(select._library())
    assert "ONE THREAD" in caplog.text and "lacks absent" in caplog.text


def test_a_torch_without_the_functions_is_not_connected(monkeypatch):
    monkeypatch.setattr(matrix_units, "_TORCH_FUNCTIONS", ("absent", "free", "malloc"))
    connected = []
    matrix_units.connect_torch(SimpleNamespace(lorapass_connect_torch=connected.append))
    assert not connected


def test_the_stand_in_says_that_it_is_slow(monkeypatch, caplog):
    monkeypatch.setenv("LORAPASS_KERNEL", "amx_emulated")
    assert kernel_for(CPU).name == "amx_emulated"
    assert "without AMX tiles" in caplog.text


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
    only_portable = {"portable": select.native_kernels()["portable"]}
    monkeypatch.setenv("LORAPASS_KERNEL", "avx512")
    with monkeypatch.context() as patch:
        patch.setattr(select, "native_kernels", lambda: only_portable)
        with pytest.raises(PlanError, match=r"'avx512' is not available.*portable, blas, pytorch"):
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
        monkeypatch.setattr(select, "find_library", lambda: tmp_path / "broken.so")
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
