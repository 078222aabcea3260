"""A misuse is an error at the line of Python that made it, which `# here` marks."""

import pytest

import bwgen
from bwgen import tile
from bwgen.tile import MMA, THREADS, TMA, Layout

INTERFACE = "kernel k { dim M = 128; in x: bf16[M, 64]; in s: f32; out y: f32[M, 64] }"
FRAGMENTS, ROWS = Layout.fragment(16, 64).over_warps(4), Layout.by_row(64).over_warps(2)
CASES = []


def refused(code, text="", arch="sm_90a", in_role=True):
    """The function is the body of a warpgroup's role, or else the kernel's own."""

    def add(function):
        CASES.append(pytest.param(function, code, text, arch, in_role, id=function.__name__))
        return function

    return add


def with_stages(x, consume, access=MMA, warps=4, stages=2):
    tile.set_grid(1)

    @tile.role()
    def load():
        with operands.produce() as (a,):
            tile.load(a, x.at(0, 0))

    reader = tile.role(warps)(lambda: consume(operands))
    buffer = tile.Buffer("a", x.shared_layout(64, 64))
    operands = tile.Pipeline("operands", stages, buffer, producers={load: TMA}, consumers={reader: access})


@refused("wrong-layout", "with a row to each thread")
def two_layouts_meet(x, s, y):
    other = tile.full(Layout.by_row(32).over_warps(2, 2), 0)
    tile.full(FRAGMENTS, 0) + other  # here


@refused("wrong-layout", "over 2 warps")
def a_layout_for_other_warps(x, s, y):
    tile.load_registers(x.at(0, 0), ROWS)  # here


@refused("wrong-layout", "several warps")
def a_reduction_across_warps(x, s, y):
    tile.reduce(tile.full(FRAGMENTS, 0), tile.ROWS)  # here


@refused("mixed-types", "tile.cast")
def an_index_is_added_to_a_float(x, s, y):
    s[()] + tile.lane_index()  # here


@refused("gpu-value", "tile.when")
def python_branches_on_a_register(x, s, y):
    if tile.lane_index() == 0:  # here
        y[0, 0] = 1


@refused("gpu-value", "tile.when")
def python_branches_on_a_size(x, s, y):
    if x.shape[0] // 2 == 64:  # here
        y[0, 0] = 1


@refused("gpu-value", "many sizes", in_role=False)
def python_counts_to_a_size(x, s, y):
    range(x.shape[0])  # here


@refused("out-of-scope", "inside `i`")
def a_value_outlives_its_loop(x, s, y):
    for i in tile.loop(4):
        last = i * 3
    y[0, last] = 1  # here


@refused("out-of-scope", "tile.variable")
def a_sum_that_is_no_variable(x, s, y):
    total = s[()]
    for i in tile.loop(4):
        total += x[0, i]  # here


@refused("broken-loop", "tile.block")
def python_breaks_a_loop(x, s, y):
    for _ in tile.loop(4):  # here
        break


@refused("invalid-operation", "whole warp")
def one_thread_shuffles(x, s, y):
    with tile.elected():
        tile.reduce(tile.full(FRAGMENTS, 0), tile.COLUMNS)  # here


@refused("read-only")
def an_input_is_written(x, s, y):
    x[0, 0] = 1  # here


@refused("bad-value", "x.at(row, column)")
def a_tensor_in_place_of_a_window(x, s, y):
    tile.store(y, tile.full(FRAGMENTS, 0))  # here


@refused("bad-value", "x[()]")
def a_tensor_in_place_of_its_value(x, s, y):
    tile.full(FRAGMENTS, 0) * s  # here


@refused("not-declaring")
def a_role_allocates(x, s, y):
    tile.allocate("late", tile.Buffer("a", x.shared_layout(64, 64)))  # here


@refused("outside-role", in_role=False)
def the_kernel_itself_loads(x, s, y):
    x[0, 0]  # here


@refused("slot-released", "`operands`", in_role=False)
def a_slot_is_used_after_its_with(x, s, y):
    def consume(operands):
        with operands.consume() as (a,):
            pass
        tile.mma(tile.accumulator(64, 64), a, a)  # here

    with_stages(x, consume)


@refused("undeclared-access", "tile.THREADS", in_role=False)
def threads_read_what_only_the_tensor_cores_may(x, s, y):
    def consume(operands):
        with operands.consume() as (a,):
            a.load(FRAGMENTS)  # here

    with_stages(x, consume)


@refused("undeclared-access", "producers", in_role=False)
def a_consumer_produces(x, s, y):
    def consume(operands):
        with operands.produce():  # here
            pass

    with_stages(x, consume)


@refused("broken-loop", "`operands`", in_role=False)
def a_slot_is_left_behind(x, s, y):
    def consume(operands):
        with tile.block() as leave, operands.consume():
            leave.when(s[()] > 0)  # here

    with_stages(x, consume)


@refused("elected", in_role=False)
def one_thread_takes_a_slot_for_many(x, s, y):
    def consume(operands):
        with tile.elected(), operands.consume():  # here
            pass

    with_stages(x, consume, THREADS)


@refused("wrong-shape", "B is 32 x 64", in_role=False)
def shapes_that_do_not_multiply(x, s, y):
    def consume(operands):
        with operands.consume() as (a,):
            tile.mma(tile.accumulator(64, 64), a, a[:32, :])  # here

    with_stages(x, consume)


@refused("format", ".to(tile.BF16)", in_role=False)
def an_accumulator_is_not_rounded_for_the_next_product(x, s, y):
    def consume(operands):
        with operands.consume() as (a,):
            tile.mma(tile.accumulator(64, 64), tile.accumulator(64, 64), a)  # here

    with_stages(x, consume)


@refused("wrong-layout", "must be 64 x 64 in MMA fragments", in_role=False)
def an_a_in_another_layout(x, s, y):
    def consume(operands):
        with operands.consume() as (b,):
            a = tile.full(Layout.coalesced(16, 64, 8).over_warps(4), 0, tile.BF16)
            tile.mma(tile.accumulator(64, 64), a, b)  # here

    with_stages(x, consume)


@refused("wrong-place", "tensor memory", arch="sm_100a", in_role=False)
def hoppers_accumulator_on_blackwell(x, s, y):
    def consume(operands):
        with operands.consume() as (a,):
            tile.mma(tile.accumulator(64, 64), a, a)  # here

    with_stages(x, consume)


@refused("wrong-layout", "by_row()", arch="sm_100a", in_role=False)
def tensor_memory_in_a_layout_that_warps_cannot_reach(x, s, y):
    tile.set_grid(1)
    (d,) = tile.allocate("d", tile.Buffer("d", tile.TmemLayout.accumulator(128, 64)))

    @tile.role(4)
    def read():
        d.load(FRAGMENTS.repeated(down=2))  # here


@refused("bad-alias", arch="sm_100a", in_role=False)
def an_alias_leaves_its_slot(x, s, y):
    (d,) = tile.allocate("d", tile.Buffer("d", tile.TmemLayout.accumulator(128, 64)))
    d.alias(tile.TmemLayout.operand(tile.BF16, 128, 64), offset=48)  # here


@refused("unused-end", "never does", in_role=False)
def nobody_fills_a_pipeline(x, s, y):
    tile.set_grid(1)
    idle, reader = tile.role()(lambda: None), tile.role(4)(lambda: None)
    buffer = tile.Buffer("a", x.shared_layout(64, 64))
    tile.Pipeline("a", 2, buffer, producers={idle: TMA}, consumers={reader: MMA})  # here


@refused("transport", "Pipeline", in_role=False)
def nothing_waits_for_a_copy(x, s, y):
    tile.set_grid(1)
    (a,) = tile.allocate("a", tile.Buffer("a", x.shared_layout(64, 64)))
    tile.role(4)(lambda: tile.load(a, x.at(0, 0), tile.CpAsync(16)))  # here


@refused("smem-overflow", "`big` takes 1 x 262,144", in_role=False)
def too_much_shared_memory(x, s, y):
    tile.allocate("big", tile.Buffer("a", x.shared_layout(256, 512)))  # here
    with_stages(x, lambda operands: None)


@refused("tmem-overflow", "640 columns", arch="sm_100a", in_role=False)
def too_much_tensor_memory(x, s, y):
    tile.allocate("d", tile.Buffer("d", tile.TmemLayout.accumulator(128, 640)))  # here
    with_stages(x, lambda operands: None)


@refused("target-lacks", "has_tmem", in_role=False)
def tensor_memory_on_hopper(x, s, y):
    tile.allocate("d", tile.Buffer("d", tile.TmemLayout.accumulator(128, 64)))  # here


@refused("register-overflow", "needs 288 registers", in_role=False)
def too_many_registers(x, s, y):
    tile.set_grid(1)
    tile.role(4)(lambda: tile.accumulator(128, 256))  # here


@refused("barrier-overflow", in_role=False)
def too_many_named_barriers(x, s, y):
    role = tile.role(4)(lambda: None)
    for _ in range(16):
        tile.Barrier(role)  # here


@refused("too-many-warps", "36 warps", in_role=False)
def too_many_warps(x, s, y):
    tile.role(1)(lambda: None)
    tile.role(32)(lambda: None)  # here


@pytest.mark.parametrize(("function", "code", "text", "arch", "in_role"), CASES)
def test_a_misuse_is_an_error_at_its_own_line(function, code, text, arch, in_role):
    def kernel(x, s, y):
        tile.set_grid(1)
        tile.role(warps=4)(lambda: function(x, s, y))

    with pytest.raises(bwgen.ProgramError) as caught:
        bwgen.compile(tile.kernel(INTERFACE)(kernel if in_role else function), arch)
    error, span = caught.value, caught.value.labels[0].span
    assert error.code == code and text in str(error)
    assert span.source.name == __file__ and span.source.text.splitlines()[span.line - 1].endswith("# here")


def test_a_mistake_in_the_interface_is_shown_in_the_python_file():
    @tile.kernel("""
    kernel k {
      in x: bf61[8]; out y: f32[8]
    }
    """)
    def misspelt(x, y):
        pass

    with pytest.raises(bwgen.SpecError) as caught:
        bwgen.compile(misspelt)
    span = caught.value.labels[0].span
    with open(span.source.name, encoding="utf-8") as file:
        assert file.readlines()[span.line - 1][span.column - 1 :].startswith("bf61[8]; out")


def test_a_function_must_take_the_tensors_of_its_interface():
    with pytest.raises(bwgen.ProgramError, match="give it the parameters x, s, y"):
        bwgen.compile(tile.kernel(INTERFACE)(lambda a, b: None))
