"""Every sample's PTX is as tests/golden has it, and assembles cleanly. Running this file updates them."""

from pathlib import Path

import pytest

import bwgen
from bwgen.isa.targets import TARGETS
from bwgen.lang import load
from bwgen.runtime.cuda.nvrtc import assemble
from bwgen.runtime.samples import samples

GOLDEN = Path(__file__).with_name("golden")
STORED = ("sm_100a", "sm_90a")  # sm_103a's differs from sm_100a's only in its name
LACKS = {"sm_90a": ("mxfp8", "nvfp4", "sparse", "sparse_nvfp4"), "sm_103a": ("int8",)}
LARGE = 4096  # where the compiler picks its largest tiles
SAMPLES = samples()
BACKWARD = "attention_backward"  # derived from the sample, and long enough for all five products in one pass


def kernels(targets):
    return [(sample, arch) for sample in SAMPLES for arch in targets if sample not in LACKS.get(arch, ())]


def stored_kernels():
    return [*kernels(STORED), *((BACKWARD, arch) for arch in STORED)]


def golden_file(sample, arch):
    return GOLDEN / f"{sample}.{arch}.ptx"


def ptx_of(sample, arch):
    if sample == BACKWARD:
        return bwgen.compile(
            bwgen.grad(SAMPLES["attention"])[1], arch, dims={"B": 4, "S": LARGE, "T": LARGE}
        ).ptx
    return bwgen.compile(SAMPLES[sample], arch).ptx


@pytest.mark.parametrize(("sample", "arch"), stored_kernels())
def test_the_ptx_of_a_sample_is_its_golden_file(sample, arch):
    stored, ptx = golden_file(sample, arch).read_text(encoding="utf-8"), ptx_of(sample, arch)
    assert ptx.splitlines() == stored.splitlines(), "if the change is meant, run `make golden`"


def test_there_is_no_other_golden_file():
    assert set(GOLDEN.iterdir()) == {golden_file(*kernel) for kernel in stored_kernels()}


@pytest.mark.parametrize(("sample", "arch"), [(sample, arch) for arch in LACKS for sample in LACKS[arch]])
def test_a_sample_is_left_out_only_where_its_target_lacks_the_instruction(sample, arch):
    with pytest.raises(bwgen.SpecError) as refused:
        ptx_of(sample, arch)
    assert refused.value.code == "target-lacks"


def assemblies():
    for sample, arch in kernels(TARGETS):
        for size in ("example", "large"):
            is_quick = (size == "large") == (arch in STORED) and (arch in STORED or sample == "gemm")
            yield pytest.param(sample, arch, size, marks=() if is_quick else pytest.mark.exhaustive)


@pytest.mark.parametrize(("sample", "arch", "size"), [*assemblies()])
def test_a_sample_assembles_with_no_spill_and_no_note(sample, arch, size):
    pytest.importorskip("cuda.bindings")
    spec = load(SAMPLES[sample])
    # Counts of batches and of experts, and the size of a head, stay as they are.
    grown = [name for name, example in spec.dims.items() if size == "large" and example > 16 and name != "D"]
    compiled = bwgen.compile(spec, arch, dims=dict.fromkeys(grown, LARGE))
    for each in compiled.passes:
        assembled = assemble(each.kernel_source, compiled.target)
        assert assembled.registers > 0, "the log was not understood"
        assert (assembled.spill_bytes, assembled.notes) == (0, ()), each.name


if __name__ == "__main__":
    texts = {golden_file(*kernel): ptx_of(*kernel) for kernel in stored_kernels()}
    GOLDEN.mkdir(exist_ok=True)
    for stale in set(GOLDEN.glob("*.ptx")) - set(texts):
        stale.unlink()
    for path, text in texts.items():
        path.write_text(text, encoding="utf-8")
    print(f"Wrote {len(texts)} files in tests/golden")
