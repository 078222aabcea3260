import subprocess
import sys

import numpy as np
import pytest

import bwgen
from bwgen.isa.targets import SM_90A, SM_100A
from bwgen.runtime.cuda import nvrtc
from bwgen.runtime.notices import notice
from tests.runtime.samples import BF16, sample

pytest.importorskip("cuda.bindings")

SOURCE = 'extern "C" __global__ void one(int *p) { *p = 1; }'


@pytest.fixture
def cache(monkeypatch, tmp_path):
    monkeypatch.setenv("BWGEN_CACHE_DIR", str(tmp_path))
    return tmp_path / "cubins"


@pytest.fixture
def assembled(monkeypatch):
    """The sources that have gone to NVRTC."""
    sources, assemble = [], nvrtc.assemble
    monkeypatch.setattr(
        nvrtc, "assemble", lambda source, target: sources.append(source) or assemble(source, target)
    )
    return sources


def test_the_log_gives_registers_spills_and_notes():
    sums = "float s[64]; int i; for (i = 0; i < 64; ++i) s[i] = p[i]; for (i = 0; i < 64; ++i) p[i] = s[i];"
    tight = f'extern "C" __global__ void __maxnreg__(24) k(volatile float *p) {{ {sums} }}'
    ignored = 'extern "C" __global__ void k() { asm volatile("setmaxnreg.inc.sync.aligned.u32 232;"); }'

    clean = nvrtc.assemble(SOURCE, SM_90A)
    assert (
        clean.cubin.startswith(b"\x7fELF") and clean.registers and not clean.spill_bytes and not clean.notes
    )
    assert nvrtc.assemble(tight, SM_90A).spill_bytes
    assert "setmaxnreg" in nvrtc.assemble(ignored, SM_90A).notes[0]
    with pytest.raises(bwgen.DeviceError, match="undefined"):
        nvrtc.assemble(SOURCE.replace("= 1", "= two"), SM_90A)


def test_a_cubin_is_made_once_for_each_source_and_target(cache, assembled):
    requests = [(SOURCE, SM_90A), (SOURCE, SM_100A), (SOURCE.replace("1", "2"), SM_90A)]
    cubins = [nvrtc.cubin_of(*request) for request in requests * 2]

    assert cubins[:3] == cubins[3:] and len(set(cubins)) == len(assembled) == 3


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-100], lambda data: data[:-1] + b"?"]
)
def test_a_damaged_entry_is_rebuilt(cache, damage):
    cubin = nvrtc.cubin_of(SOURCE, SM_90A)
    (entry,) = cache.iterdir()
    whole = entry.read_bytes()
    entry.write_bytes(damage(whole))

    assert nvrtc.cubin_of(SOURCE, SM_90A) == cubin
    assert entry.read_bytes() == whole


def test_a_cache_that_cannot_be_written_is_done_without(cache):
    cubin = nvrtc.assemble(SOURCE, SM_90A).cubin
    cache.mkdir(mode=0o555)
    assert nvrtc.cubin_of(SOURCE, SM_90A) == cubin

    cache.rename(cache.with_name("moved"))
    cache.write_text("a file stops even root")
    assert nvrtc.cubin_of(SOURCE, SM_90A) == cubin


@pytest.mark.parametrize("variable", ["BWGEN_CACHE_DIR", "XDG_CACHE_HOME"])
def test_a_cache_in_an_unknown_home_folder_is_done_without_and_named(monkeypatch, caplog, variable):
    monkeypatch.delenv("BWGEN_CACHE_DIR")
    monkeypatch.setenv(variable, "~nobody_here/x")
    notice.cache_clear()

    assert nvrtc.cubin_of(SOURCE, SM_90A).startswith(b"\x7fELF")
    (message,) = caplog.messages
    assert "`~nobody_here` is unknown" in message


def test_eight_processes_share_one_cold_cache(cache):
    program = (
        "import sys; from bwgen.runtime.cuda import nvrtc; from bwgen.isa.targets import SM_90A;"
        "sys.stdin.read();"
        f"sys.stdout.buffer.write(nvrtc.cubin_of({SOURCE!r}, SM_90A))"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    processes = [subprocess.Popen([sys.executable, "-c", program], **pipes) for _ in range(8)]
    for process in processes:
        process.stdin.close()

    assert {process.stdout.read() for process in processes} == {nvrtc.assemble(SOURCE, SM_90A).cubin}
    assert [process.wait() for process in processes] == [0] * 8
    assert len(list(cache.iterdir())) == 1


@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a"])
@pytest.mark.parametrize("past_a_line", [0, 16])
def test_sampled_sizes_of_m_to_16384_take_a_handful_of_compilations_and_none_after_a_restart(
    cache, assembled, arch, past_a_line
):
    memory = np.empty(16385 * 8192, np.uint8)
    start = -memory.ctypes.data % 128 + past_a_line
    a = memory[start : start + 16384 * 8192].view(BF16).reshape(-1, 4096)
    b = a[:4096]

    def sweep():
        kernel = sample("gemm", arch=arch, device="sim")
        sizes = {*np.geomspace(1, 16384, 60).astype(int), *range(128, 16385, 384), 16384}
        return {kernel.compiled_for(a[:m], b).cubin for m in sizes}

    widths = 3 * (arch == "sm_100a")  # 160, 192 and 224, which fill its last wave
    assert len(cubins := sweep()) == len(assembled) <= 8 + widths
    assembled.clear()
    assert sweep() == cubins and not assembled
