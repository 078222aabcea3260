"""What nvcc's modules have: several entries, C++ names, and tensor maps outside the parameters."""

import numpy as np
import pytest

import bwgen
from bwgen import sim
from tests.sim.kernels import edited, fault, kernel, wait

SMALL, LARGE, PLAIN = "_ZN3ops4fillILi1EEEvPj", "_ZN3ops4fillILi2EEEvPj", "_Z5clearPj"


def entry(symbol, variable, value):
    return f"""
.visible .entry {symbol}(.param .u64 {symbol}_param_0) {{
    .reg .b32 %r; .reg .b64 %d;
    mov.u32 %r, %warpid; add.u32 %r, %r, {value};
    st.shared.u32 [{variable} + 8], %r;
    ld.shared.u32 %r, [{variable} + 8];
    ld.param.u64 %d, [{symbol}_param_0];
    st.global.u32 [%d], %r;
}}"""


MODULE = f""".version 8.8
.target sm_90a
.address_size 64
.shared .align 4 .b8 _ZZN3ops4fillILi1EEEvPjE4tile[1024];
.shared .align 4 .b8 _ZZN3ops4fillILi2EEEvPjE4tile[40960];
.shared .align 4 .b8 _ZN3ops5spareE[16];
{entry(SMALL, "_ZZN3ops4fillILi1EEEvPjE4tile", 1)}
{entry(LARGE, "_ZZN3ops4fillILi2EEEvPjE4tile", 2)}
{entry(PLAIN, "_ZN3ops5spareE", 3)}
"""


def stored(name, block=32, **launch):
    data = np.zeros(1, np.uint32)
    sim.launch(MODULE, [data], block=block, entry=name, **launch)
    return data[0]


def test_an_entry_is_charged_only_for_the_shared_variables_that_it_uses():
    assert stored(SMALL, shared_bytes=232_448 - 1024) == 1
    with pytest.raises(sim.Fault, match=f"needs {232_448 - 1024 + 40960} bytes"):
        stored(LARGE, shared_bytes=232_448 - 1024)


CALLEES = """
.func (.param .b32 result) inner(.param .b32 x);
.func unused() { .shared .b8 own[4096]; ret; }
.func outer() { .shared .b8 local[512]; st.shared.u8 [local], 0; call.uni (r), inner, (x); ret; }
.func (.param .b32 result) inner(.param .b32 x) { st.shared.u8 [_ZN3ops5spareE], 0; call outer; ret; }
"""


def test_an_entry_is_charged_for_the_shared_variables_of_what_it_calls():
    ptx = edited(MODULE, f".visible .entry {SMALL}", f"{CALLEES}.visible .entry {SMALL}")
    with pytest.raises(sim.Fault, match=f"needs {232_448 + 1024 + 512 + 16} bytes"):
        sim.launch(edited(ptx, "%r, 1;", "%r, 1; ret; call outer;"), shared_bytes=232_448, entry=SMALL)


@pytest.mark.parametrize(
    ("name", "value"),
    [(LARGE, 2), ("ops::fill<2>", 2), ("void ops::fill< 1 >(unsigned int *)", 1), ("clear", 3)],
)
def test_an_entry_is_chosen_by_its_symbol_or_by_enough_of_its_name(name, value):
    assert stored(name) == value


@pytest.mark.parametrize(
    ("name", "words"),
    [
        (None, "no entry was chosen; the PTX has: ops::fill<1>(unsigned int*), ops::fill<2>"),
        ("ops::fill", "`ops::fill` names more than one entry"),
        ("cle", "there is no entry `cle`"),
    ],
)
def test_a_name_that_picks_no_single_entry_is_refused_with_the_readable_names(name, words):
    with pytest.raises(bwgen.ArgumentError) as caught:
        stored(name)
    assert words in caught.value.message
    assert "_Z" not in caught.value.message


@pytest.mark.parametrize(("name", "place"), [(SMALL, "on tile+0x8 in"), (PLAIN, "on ops::spare+0x8 in")])
def test_a_fault_shows_variables_and_statements_demangled(name, place):
    found = fault(stored, name, block=64)
    assert place in found.message
    assert "_Z" not in found.message


def test_errors_name_a_cpp_kernel_and_its_parameters_readably():
    with pytest.raises(bwgen.ArgumentError, match=r"`clear\(unsigned int\*\)` takes 1 arguments"):
        sim.launch(MODULE, [], entry=PLAIN)
    assert "byte 0 of `param_0`" in fault(sim.launch, MODULE, [np.zeros(0)], block=32, entry=PLAIN).message


def test_a_name_that_only_looks_mangled_is_left_alone():
    with pytest.raises(bwgen.ArgumentError, match="`_Zebra` takes 1 arguments"):
        sim.launch(edited(kernel(""), "test(", "_Zebra("), [])


def through_map(find):
    """Copies a row to `data` through the tensor map whose address those statements leave in %d1."""
    return kernel(
        f"""{find}
        elect.sync _|%p0, -1; @!%p0 ret; mbarrier.init.shared.b64 [%s + 128], 1;
        mbarrier.arrive.expect_tx.shared.b64 _, [%s + 128], 128;
        cp.async.bulk.tensor.1d.shared::cluster.global.mbarrier::complete_tx::bytes
            [%s], [%d1, {{0}}], [%s + 128];
        {wait("%s + 128", 0)}
        cp.async.bulk.global.shared::cta.bulk_group [%data], [%s], 128;""",
        ".param .u64 maps, .param .u64 data",
    )


ROWS = np.arange(64, dtype=np.uint32).reshape(2, 32)
FIRST, SECOND = (sim.TensorMap(row, 2, [32], [], [32]) for row in ROWS)


def copied(ptx, maps, **launch):
    data = np.zeros(32, np.uint32)
    sim.launch(ptx, [maps, data], block=32, shared_bytes=136, **launch)
    return data.tolist()


@pytest.mark.parametrize(
    ("maps", "find"),
    [
        (SECOND, "mov.b64 %d1, %maps;"),
        ([FIRST, SECOND], "add.u64 %d1, %maps, 128;"),
        ([sim.Struct(bytes(192), {0: ROWS, 64: SECOND})], "add.u64 %d1, %maps, 64;"),
        ([[FIRST], [SECOND]], "ld.global.u64 %d1, [%maps + 8];"),
        (sim.Struct(bytes(8), {0: [SECOND]}), "mov.b64 %d1, %maps;"),
    ],
    ids=["one", "array", "struct", "array of pointers", "pointer in a struct"],
)
def test_a_tensor_map_may_lie_in_global_memory(maps, find):
    assert copied(through_map(find), maps) == ROWS[1].tolist()


def test_a_list_is_bounded_like_any_array():
    found = fault(copied, through_map("add.u64 %d1, %maps, 128;"), [FIRST])
    assert (found.kind, "byte 128 of `maps`" in found.message) == ("bounds", True)


def with_variable(space):
    ptx = through_map(f"cvta.{space}.u64 %d1, _ZN3ops4mapsE; add.u64 %d1, %d1, 128;")
    return edited(ptx, ".visible", f".{space} .align 64 .b8 _ZN3ops4mapsE[256];\n.visible")


@pytest.mark.parametrize("space", ["const", "global"])
def test_a_tensor_map_may_lie_in_a_variable_of_the_module(space):
    assert copied(with_variable(space), ROWS, variables={"ops::maps": [FIRST, SECOND]}) == ROWS[1].tolist()


def test_an_array_that_is_given_for_a_variable_is_its_contents():
    ptx = kernel("ld.const.u32 %r0, [table + 4]; st.global.u32 [%data], %r0;")
    ptx, data = edited(ptx, ".visible", ".const .u32 table[2] = {1, 2};\n.visible"), np.zeros(1, np.uint32)
    sim.launch(ptx, [data], block=32, variables={"table": np.array([5, 6], np.uint32)})
    assert data[0] == 6


@pytest.mark.parametrize(
    ("maps", "variables", "words"),
    [
        ([FIRST, 3], {}, r"`maps\[1\]` was given a int"),
        (ROWS, {"maps": FIRST}, "no .global or .const variable `maps`; the PTX has: ops::maps"),
        (ROWS, {"ops::maps": FIRST}, "`ops::maps` takes 256 bytes, and was given 128"),
    ],
)
def test_a_list_or_a_variable_that_does_not_fit_is_refused(maps, variables, words):
    with pytest.raises(bwgen.ArgumentError, match=words):
        copied(with_variable("const"), maps, variables=variables)
