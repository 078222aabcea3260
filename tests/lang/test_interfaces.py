"""Specs that declare a kernel's tensors and say nothing of what it computes."""

import pytest

import bwgen
from bwgen.lang import load, load_interface
from bwgen.reference.examples import example_inputs
from bwgen.reference.reference import reference

BARE = """kernel bare {
  dim M = 6, N = 5, K = 64
  in a: bf16[M, K]; in scales: e8m0[M, K / 32]; in rows: i32[M]; in alpha: f32
  inout c: f32[M]; out d: bf16[M, K]
}"""


def code_of(function, *args):
    with pytest.raises(bwgen.SpecError) as caught:
        function(*args)
    return caught.value.code


def test_an_interface_has_dims_and_tensors_and_no_equations(tmp_path):
    (path := tmp_path / "bare.bwk").write_text(BARE)
    spec = load_interface(path)

    assert (spec.name, spec.has_equations) == ("bare", False)
    assert spec.with_dims({"M": 9}) == {"M": 9, "N": 5, "K": 64}
    assert [tensor.name for tensor in spec.tensors] == ["a", "scales", "rows", "alpha", "c", "d"]
    assert load_interface(spec) is spec


def test_a_whole_spec_is_an_interface_too():
    assert load_interface(bwgen.sample("gemm")).has_equations


def test_an_interface_has_example_inputs():
    spec = load_interface(BARE)
    inputs = example_inputs(spec, spec.dims)

    assert isinstance(inputs.pop("alpha"), float)
    assert {name: (value.shape, value.dtype.name) for name, value in inputs.items()} == {
        "a": ((6, 64), "bfloat16"),
        "scales": ((6, 2), "float8_e8m0fnu"),
        "rows": ((6,), "int32"),
        "c": ((6,), "float32"),
    }


@pytest.mark.parametrize(
    ("text", "code"),
    [
        (BARE.replace("}", "c[m] = alpha }"), "no-output"),
        (BARE.replace("inout c: f32[M]; out d: bf16[M, K]", ""), "no-output"),
        (BARE.replace("d: bf16[M, K]", "d: bf16[M, N]"), "bad-size"),
    ],
)
def test_an_interface_has_outputs_of_known_sizes_and_defines_all_or_none(text, code):
    assert code_of(load_interface, text) == code


def test_an_interface_can_be_neither_compiled_nor_evaluated():
    spec = load_interface(BARE)

    assert code_of(load, BARE) == "no-output"
    assert code_of(bwgen.compile, spec) == "no-equations"
    assert code_of(reference, spec, spec.dims, example_inputs(spec, spec.dims)) == "no-equations"
