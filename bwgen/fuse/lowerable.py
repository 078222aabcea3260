"""What a kernel can do with each tensor, and the refusal for a problem that asks for more."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from bwgen.diagnostics import quoted
from bwgen.errors import Label, Span, SpecError
from bwgen.fuse.columns import Across, InBlock, Periodic
from bwgen.fuse.problem import BATCH_AXES, Axis, Coordinate, Expr, Extent, Number, Operand, Problem, Read, Run
from bwgen.isa.formats import F32, I32
from bwgen.isa.mma import MAX_N
from bwgen.lang.refusal import refusal
from bwgen.lang.terms import Equation, Group, is_within, outermost_reductions, scaled
from bwgen.signature import Size, Tensor

_APART = "compute its parts in several kernels"
# In one row of a block: of the registers of two threads, and of the outputs in shared memory.
_MOST_BLOCK_WORDS, _MOST_BLOCK_BITS = 2 * 176, 128 * 48


def check_equations(equations: Sequence[Equation]) -> None:
    """Tiles finish in any order, so none can clear a tensor first, or read where another may write."""
    read = {node.tensor for equation in equations for node in equation.walk() if isinstance(node, Read)}
    for equation in equations:
        tensor = equation.tensor
        is_out, is_read = tensor.role == "out", tensor in read
        adds_exactly = tensor.format is F32 or (tensor.format is I32 and equation.value.kind == "i32")
        if (
            ((is_out and is_read) if equation.is_plain or equation.is_folded else (is_out or is_read))
            or (equation.adds and not adds_exactly)
            or any(map(outermost_reductions, equation.subscripts))
        ):
            raise _cannot_compute(tensor, equation.span)


def _cannot_compute(tensor: Tensor, span: Span) -> SpecError:
    return refusal("bad-output", f"an epilogue cannot compute `{tensor.name}`", span, fix=_APART)


def check(problem: Problem) -> None:
    for side in (Axis.M, Axis.N):
        for operand in (operands := problem.operands_along(side)):
            _check_operand(operand, side)
            _check_alike(operands[0], operand)
    _check_sparsity(problem)
    _check_loop(problem)
    own = [store.target for store in problem.stores if store.every == 1]
    for expr in problem.epilogue:
        _check_plain_reads(expr, own, in_epilogue=True)
    for target in problem.targets:
        for index in target.indices:
            _check_plain_reads(index, [], in_epilogue=True)
        if target.tensor.format.bits < 8 and not (target in own and _has_even_rows(problem, target)):
            raise _cannot_compute(target.tensor, target.span)
    for side in {each.over for each in problem.reductions} - {Axis.K}:
        for read in (operand.read for operand in problem.operands_along(side)):
            if any(side in index.axes and not index.axes.isdisjoint(BATCH_AXES) for index in read.indices):
                # As in `max(i < 32, h[m, n + i])`, where each window would be a product of its own.
                raise refusal("overlap", "this reduces over windows of a product", read.span, fix=_APART)
    if problem.block > 1:
        _check_blocks(problem)


def _has_even_rows(problem: Problem, target: Read) -> bool:
    """Whether its last axis is a side of the tiles, so that no two of them share a byte."""
    *others, last = target.indices
    sides = (side for side in (Axis.M, Axis.N) if not (problem.run and problem.run.axis is side))
    return _is_whole(last, *sides) and not any(last.axes & other.axes for other in others)


def footprint(problem: Problem) -> float:
    """About how many words the epilogue holds for each element of a block, beside the products.

    The first output takes the place of a product. The weights are from what ptxas spills.
    """
    nodes = {node for expr in problem.epilogue for node in expr.walk()}
    reads = (node for node in nodes if isinstance(node, Read) and Axis.N in node.axes)
    formats = (each.target.tensor.format for each in problem.of_head(problem.stores, 0) if each.every == 1)
    totals = [node for node in nodes if isinstance(node, Across)]
    outputs = sorted(format.bits / 32 if format.bits >= 8 else 1 for format in formats)
    return (
        sum(_share_held(read, problem.block) for read in reads)
        + sum(outputs[:-1])
        + sum(4 / each.size for each in totals if each.size < problem.block)
        + max(len(totals) // problem.heads + sum(each.function == "argmax" for each in totals) - 1, 0) / 2
        + len(problem.reductions) / 4
    )


def _share_held(read: Read, block: int) -> float:
    """A thread's rows share what varies only along N, and the parts of a block share `cos[m, d % 64]`."""
    tables = [index.table.values for index in read.indices if isinstance(index, Periodic)]
    distinct = len(set(tables[0])) / block if tables else 1
    return max(distinct, 0.5) * (1 if Axis.M in read.axes else 0.25)


def _check_blocks(problem: Problem) -> None:
    """A thread holds its share of a block of each product and each output at once."""
    nodes = [node for expr in problem.epilogue for node in expr.walk() if isinstance(node, InBlock)]
    formats = (store.target.tensor.format for store in problem.stores if store.every == 1)
    bits, size = sum(format.bits if format.bits >= 8 else 32 for format in formats), problem.sizes[Axis.N]
    is_even = size.over == 1 and size.times % problem.block == 0
    if (
        not all(_is_whole(node.column, Axis.N) for node in nodes)
        or (problem.run and problem.run.axis is Axis.N)
        or len(problem.b) * problem.block > MAX_N
        or (len(problem.b) + footprint(problem)) * problem.block > _MOST_BLOCK_WORDS
        or bits * problem.block > _MOST_BLOCK_BITS
        or any(isinstance(node, Across) and node.size * 8 < problem.block for node in nodes)
        or not (is_even or all(_ends_at(b.read, size) for b in problem.operands_along(Axis.N)))
    ):
        raise refusal("bad-block", "no tile holds these blocks of columns", problem.span, fix=_APART)


def _ends_at(read: Read, size: Size) -> bool:
    """Whether it is out of range past N, where a kernel takes a product for 0."""
    return any(
        isinstance(index, Coordinate)
        and (index.axis, index.over) == (Axis.N, 1)
        and index.plus >= 0
        and is_within(axis, scaled(size, index.times, 1))
        for index, axis in zip(read.indices, read.tensor.shape, strict=True)
    )


def check_overlap(problem: Problem) -> None:
    """Storing a product, and reading it at other columns, is faster than multiplying again."""
    size = problem.sizes[Axis.N]
    for x, y in itertools.combinations((b.read for b in problem.b), 2):
        if x.tensor != y.tensor:
            continue
        match [pair for pair in zip(x.indices, y.indices, strict=True) if pair[0] is not pair[1]]:
            case [(Coordinate(axis=Axis.N) as first, Coordinate(axis=Axis.N) as second)]:
                shift, residue = divmod(abs(first.plus - second.plus), first.times)
                if first.times == second.times and not residue and (size.dim or shift < size.times):
                    raise refusal("overlap", "these products have the same columns", y.span, fix=_APART)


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
        yield from operand.reads
    yield from (bound.value for bound in problem.bounds)
    yield from problem.targets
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
    for read in operand.reads:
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
    has_blocks = any(operand.factors or operand.table or operand.read.tensor.sparse for operand in operands)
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


def _check_plain_reads(expr: Expr, targets: list[Read], in_epilogue: bool = False) -> None:
    for read in (node for node in expr.walk() if isinstance(node, Read)):
        tensor = read.tensor
        if tensor.role == "inout" and read not in targets:
            cause = "any other element may already have been overwritten"
            fix = "read it with the indices it is written with, or pass the old values as another `in`"
            message = f"`{tensor.name}` is an `inout`, and can be read only at the element being written"
            raise refusal("bad-inout", message, read.span, cause=cause, fix=fix)
        if in_epilogue and not tensor.sparse:
            continue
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
