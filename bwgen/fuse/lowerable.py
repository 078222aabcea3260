"""What a kernel can do with each tensor, and the refusal for a problem that asks for more."""

from __future__ import annotations

from collections.abc import Iterator

from bwgen.diagnostics import quoted
from bwgen.errors import Label, Span
from bwgen.fuse.problem import Axis, Coordinate, Expr, Extent, Number, Operand, Problem, Read, Run
from bwgen.isa.formats import E8M0
from bwgen.lang.refusal import refusal
from bwgen.lang.terms import Equation, Group, Reduce

_APART = "compute its parts in several kernels"


def check_equation(equation: Equation) -> None:
    tensor = equation.tensor
    is_stored = tensor.format.bits >= 8 and tensor.format is not E8M0 and not tensor.blocked
    if not (equation.is_plain and is_stored) or any(
        (isinstance(node, Read) and node.tensor.role == "out")
        or (isinstance(node, Reduce) and node.function not in ("sum", "max"))
        for node in equation.walk()
    ):
        raise refusal("bad-output", f"an epilogue cannot compute `{tensor.name}`", equation.span, fix=_APART)


def check(problem: Problem) -> None:
    for side in (Axis.M, Axis.N):
        for operand in (operands := problem.operands_along(side)):
            _check_operand(operand, side)
            _check_alike(operands[0], operand)
    _check_sparsity(problem)
    _check_loop(problem)
    targets = [store.target for store in problem.stores]
    epilogue = [s.value for s in problem.stores] + [r.value for r in problem.reductions if r.over != Axis.K]
    for expr in epilogue:
        _check_plain_reads(expr, targets)


def run_along(row: Coordinate, group: Group) -> Run:
    if row.axis not in (Axis.M, Axis.N) or row.times != 1:
        message = f"`{group.index.name}` is not the index of an operand's rows, so it cannot be cut into runs"
        fix = "group the rows of one operand, as in `sum(k, x[m, k] * w[group(m, ends), n, k])`"
        raise refusal("bad-group", message, group.span, fix=fix)
    return Run(kind="i32", axis=row.axis, ends=group.ends, span=group.span)


def only_run(problem: Problem) -> Run | None:
    found = {node for root in _roots(problem) for node in root.walk() if isinstance(node, Run)}
    runs = sorted(found, key=lambda run: run.span.start)
    if len(runs) > 1:
        first = Label(runs[0].span, "the other")
        fix = "use the same index and the same ends in every `group`"
        raise refusal(
            "bad-group", "a kernel can be cut into runs in one way only", runs[1].span, first, fix=fix
        )
    return runs[0] if runs else None


def check_operand_reduction(target: Read, value: Expr, operands: tuple[Operand, ...], span: Span) -> None:
    """Threads reduce an operand as it passes through shared memory, where they see nothing else."""
    leaves = set(_leaves(value))
    for read in (operand.read for operand in operands if leaves == {operand.read}):
        grouped = any(isinstance(node, Run) for node in read.walk())
        if not (grouped or read.tensor.sparse or (read.axes ^ target.axes) & {Axis.M, Axis.N}):
            return
    raise refusal(
        "bad-reduction",
        "a reduction along the summed axis can read only one operand, neither sparse nor grouped",
        span,
        cause="it is computed from that operand's tiles as the tensor cores read them",
        fix="write it with that operand and numbers alone, as in `db[n] = sum(t, dy[t, n])`",
    )


def _roots(problem: Problem) -> Iterator[Expr]:
    for operand in (*problem.operands_along(Axis.M), *problem.operands_along(Axis.N)):
        yield from filter(None, (operand.read, operand.scale))
    yield from (bound.value for bound in problem.bounds)
    yield from (store.value for store in problem.stores)
    yield from (reduction.value for reduction in problem.reductions)


def _leaves(value: Expr) -> Iterator[Expr]:
    """The reads and coordinates of an expression, leaving out what is only inside a read's brackets."""
    seen, pending = {value}, [value]
    while pending:
        expr = pending.pop()
        if isinstance(expr, Read) or not (expr.children or isinstance(expr, Number | Extent)):
            yield expr
        else:
            pending += set(expr.children) - seen
            seen.update(expr.children)


def _check_operand(operand: Operand, rows: Axis) -> None:
    others = Axis.N if rows == Axis.M else Axis.M
    for read in filter(None, (operand.read, operand.scale)):
        if read.tensor.role != "in":
            fix = "declare it `in`, and write the result to another tensor"
            cause = "other tiles would overwrite it while it is still being read"
            message = f"`{read.tensor.name}` is an `inout`, and cannot be multiplied"
            raise refusal("bad-inout", message, read.span, cause=cause, fix=fix)
        for index in read.indices:
            _check_plain_reads(index, [])
            if others in index.axes or {rows, Axis.K} <= index.axes:
                message = f"an index of {quoted(read.span)} varies along two axes of the product"
                cause = "an operand's index follows its rows or the summed axis, as in `x[token[m], k]`"
                fix = "rearrange the tensor beforehand"
                raise refusal("bad-operand", message, read.span, cause=cause, fix=fix)
        for run in (node for node in read.walk() if isinstance(node, Run) and node.axis == rows):
            message = f"{quoted(read.span)} is indexed by the runs of its own rows"
            fix = "index the other operand by the run, as in `x[m, k] * w[group(m, ends), n, k]`"
            raise refusal("bad-group", message, read.span, Label(run.span, "this run"), fix=fix)
    if operand.read.tensor.blocked:
        _check_plain_reads(operand.read, [])
    scale = operand.scale
    if scale and (scale.tensor.sparse or scale.tensor.format.bits < 8):
        _check_plain_reads(scale, [])
    if scale and scale.tensor.blocked and Axis.K not in scale.indices[-1].axes:
        fix = "declare it as in `e8m0[M, K / 32] blocked`, or delete `blocked`"
        raise refusal("bad-scale", "blocked scales have the summed axis last", scale.span, fix=fix)


def _check_alike(first: Operand, other: Operand) -> None:
    def storage(operand: Operand) -> tuple[object, ...]:
        return operand.read.tensor.format, operand.block, operand.scale and operand.scale.tensor.format

    if storage(first) != storage(other):
        message = f"{quoted(other.read.span)} and {quoted(first.read.span)} differ in type or in scales"
        cause = "products that share an operand run as one instruction"
        fix = "give both the same type, and the same kind of scale"
        raise refusal("bad-operand", message, other.read.span, Label(first.read.span), cause=cause, fix=fix)


def _check_loop(problem: Problem) -> None:
    """Scales, metadata and reductions along K take a step's number for its place in one whole K."""
    operands = (*problem.operands_along(Axis.M), *problem.operands_along(Axis.N))
    is_plain = not (problem.addends or problem.outer_axes or problem.exact_bounds)
    has_blocks = any(operand.scale or operand.read.tensor.sparse for operand in operands)
    reduces = any(reduction.over is Axis.K for reduction in problem.reductions)
    if (
        (has_blocks and not is_plain)
        or (reduces and (problem.bounds or not is_plain))
        or (problem.addends and len(problem.b) > 1)
    ):
        raise refusal("bad-loop", "these products cannot go round one loop", problem.span, fix=_APART)
    for bound in problem.bounds:
        _check_plain_reads(bound.value, [])


def _check_sparsity(problem: Problem) -> None:
    for b in (b for b in problem.b if b.read.tensor.sparse):
        message = "only one operand can be sparse, and every product must share it"
        raise refusal("bad-sparse", message, b.read.span, fix=f"delete `sparse` from `{b.read.tensor.name}`")
    read = problem.a.read
    if not read.tensor.sparse:
        return
    *leading, rows, columns = read.indices
    whole = _is_whole(rows, Axis.M) and _is_whole(columns, Axis.K)
    whole &= read.tensor.shape[-2:] == (problem.sizes[Axis.M], problem.sizes[Axis.K])
    if not whole or not all(
        isinstance(i, Run | Number) or _is_whole(i, *problem.batch_axes) for i in leading
    ):
        raise refusal(
            "bad-sparse",
            f"{quoted(read.span)} is sparse, so its last two indices must be its rows and the summed index",
            read.span,
            cause="it is compressed along its last axis, and its metadata is laid out in blocks of 128 rows",
            fix="index it as in `a[m, k]`; gather or transpose it before `bwgen.formats.compress`",
        )


def _is_whole(index: Expr, *axes: Axis) -> bool:
    return (
        isinstance(index, Coordinate)
        and index.axis in axes
        and (index.times, index.plus, index.over) == (1, 0, 1)
    )


def _check_plain_reads(expr: Expr, targets: list[Read]) -> None:
    for read in (node for node in expr.walk() if isinstance(node, Read)):
        tensor = read.tensor
        if tensor.role == "inout" and read not in targets:
            cause = "any other element may already have been overwritten"
            fix = "read it with the indices it is written with, or pass the old values as another `in`"
            message = f"`{tensor.name}` is an `inout`, and can be read only at the element being written"
            raise refusal("bad-inout", message, read.span, cause=cause, fix=fix)
        if tensor.blocked:
            stored, use, fix = "blocked", "a scale inside a product", "delete `blocked`"
        elif tensor.sparse:
            stored, use, fix = "sparse", "an operand of a product", "pass a dense copy as another `in`"
        elif tensor.format.bits < 8:
            stored, use, fix = (
                tensor.format.name,
                "an operand of a product",
                "give it a type of 8 bits or more",
            )
        else:
            continue
        raise refusal("bad-read", f"`{tensor.name}` is {stored}, and can only be {use}", read.span, fix=fix)
