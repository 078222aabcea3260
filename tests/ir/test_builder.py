import pytest

from bwgen.ir import ops
from bwgen.ir.builder import Builder
from bwgen.ir.printer import name_registers, ptx_lines
from bwgen.ir.prune import prune


def printed(b):
    prune(b.body)
    name_registers([], b.body)
    return [line.strip() for line in ptx_lines(b.body)]


def test_constants_fold_into_the_address_and_unread_results_go():
    b = Builder()
    thread = b.special("tid.x")
    b.special("ctaid.x") * 3
    b.store("shared", (thread + 1) * 4 + 8, 1.0)
    assert printed(b) == [
        "mov.u32 %my_tid_x, %tid.x;",
        "shl.b32 %t0, %my_tid_x, 2;",
        "st.shared.b32 [%t0 + 12], 0f3F800000;",
    ]


def test_a_value_is_reused_only_where_it_is_sure_to_have_been_computed():
    b = Builder()
    thread = b.special("tid.x")
    before = thread * 3
    with b.when(thread < 1, "first"):
        inside = thread * 5
        assert thread * 3 is before
    assert thread * 5 is not inside


def test_arithmetic_on_a_variable_is_never_reused():
    b = Builder()
    total = b.variable("total", 0)
    assert total + 1 is not total + 1


def test_zero_and_negative_zero_are_different_constants():
    b = Builder()
    assert b.held(0.0) is not b.held(-0.0)


def test_a_branch_known_in_the_compiler_leaves_no_trace():
    b = Builder()
    with b.when(True, "always"):
        b.sync_warp()
    with b.when(False, "never"):
        b.emit(ops.FenceProxy())
    assert printed(b) == ["bar.warp.sync 0xFFFFFFFF;"]


def test_a_register_cannot_steer_the_compiler():
    with pytest.raises(TypeError, match=r"Builder\.when"):
        bool(Builder().special("tid.x") < 1)
