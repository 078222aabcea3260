"""Any spec as a single pass of the rows family, whatever `fuse` would make of it."""

from functools import cache

from bwgen.fuse import Pass, Passes
from bwgen.fuse.rows import Rows
from bwgen.lang.terms import Reduce, free_indices


@cache
def _cut(spec):
    equations = spec.mathematics.equations
    indices = dict(max((equation.indices for equation in equations), key=len))
    free = [free_indices(x) for equation in equations for x in equation.walk() if isinstance(x, Reduce)]
    shared = {*indices}.intersection(*free, *(equation.indices for equation in equations))
    column = next(((index, indices.pop(index)) for index in [*indices][::-1] if index not in shared), None)
    rows = Rows(spec.name, spec.tensors, equations, indices, column)
    return Passes((Pass(spec, rows, equations[0].tensor.name, ""),), ())


def one_pass(spec, call, *_):
    return _cut(spec)
