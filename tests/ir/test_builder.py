import pytest

from bwgen import ProgramError
from bwgen.ir import ops
from bwgen.ir.builder import Builder
from bwgen.ir.printer import name_registers, ptx_lines
from bwgen.ir.prune import prune
from bwgen.isa.targets import SM_100A


def printed(b):
    prune(b.root.body)
    name_registers([], b.root.body)
    return [line.strip() for line in ptx_lines(b.root.body)]


def test_constants_fold_into_the_address_and_unread_results_go():
    b = Builder(SM_100A)
    thread = b.special("tid.x")
    b.special("ctaid.x") * 3
    b.store("shared", (thread + 1) * 4 + 8, 1.0)
    assert printed(b) == [
        "mov.u32 %my_tid_x, %tid.x;",
        "shl.b32 %t0, %my_tid_x, 2;",
        "st.shared.b32 [%t0 + 12], 0f3F800000;",
    ]


def test_a_value_is_reused_only_where_it_is_sure_to_have_been_computed():
    b = Builder(SM_100A)
    thread = b.special("tid.x")
    before = thread * 3
    with b.when(thread < 1, "first"):
        inside = thread * 5
        assert thread * 3 is before
    assert thread * 5 is not inside


def test_arithmetic_on_a_variable_is_never_reused():
    b = Builder(SM_100A)
    total = b.variable("total", 0)
    assert total + 1 is not total + 1


def test_zero_and_negative_zero_are_different_constants():
    b = Builder(SM_100A)
    assert b.held(0.0) is not b.held(-0.0)


def test_a_branch_known_in_the_compiler_leaves_no_trace():
    b = Builder(SM_100A)
    with b.when(True, "always"):
        b.sync_warp()
    with b.when(False, "never"):
        b.emit(ops.FenceProxy())
    assert printed(b) == ["bar.warp.sync 0xFFFFFFFF;"]


def test_a_register_cannot_steer_the_compiler():
    with pytest.raises(ProgramError, match=r"tile\.when"):
        bool(Builder(SM_100A).special("tid.x") < 1)


def test_equality_is_a_comparison_on_the_gpu():
    b = Builder(SM_100A)
    thread = b.special("tid.x")
    b.store("shared", thread, 1, guard=(thread == 0) | (b.held(0.5) != b.held(float("nan"))))
    assert [line.split()[0] for line in printed(b) if "setp" in line] == ["setp.eq.s32", "setp.neu.f32"]


@pytest.mark.parametrize(("start", "stop"), [(5, 5), (7, 5)])
def test_an_empty_range_has_no_lap(start, stop):
    b = Builder(SM_100A)
    with b.count("i", start, stop):
        b.emit(ops.FenceProxy())
    assert printed(b) == []


def test_a_range_that_may_be_empty_is_tested_before_its_first_lap():
    b = Builder(SM_100A)
    with b.count("i", 5, b.special("tid.x")):
        b.emit(ops.FenceProxy())
    assert printed(b)[1:3] == ["setp.gt.s32 %c0, %my_tid_x, 5;", "@!%c0 bra has_i_end;"]


def test_what_is_hoisted_comes_before_the_loop_and_cannot_use_its_values():
    b = Builder(SM_100A)
    thread = b.special("tid.x")
    with b.count("i", 0, 4) as i:
        inside = thread * 3
        with b.outside(b.root):
            hoisted = thread * 3
            with pytest.raises(ProgramError, match="made inside `i`"):
                i * 3
        b.store("shared", hoisted, inside)
    lines = printed(b)
    assert hoisted is not inside and lines.index(f"mul.lo.s32 {hoisted}, %my_tid_x, 3;") < lines.index("i:")
