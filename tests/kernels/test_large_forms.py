"""The kernels of a large call's passes, run at small sizes."""

import pytest

from bwgen.compiler import Compiler
from bwgen.signature import Call
from tests.fuse.large_forms import FORMS
from tests.support.exact import spec_of

pytestmark = pytest.mark.exhaustive


@pytest.mark.parametrize("name", FORMS)
def test_the_kernels_of_a_large_layer_compute_a_small_one(machine, monkeypatch, name):
    (large, small, statements, *_), cut = FORMS[name], Compiler.cut
    monkeypatch.setattr(Compiler, "cut", lambda self, _, *more: cut(self, Call(self.spec.dims, 132), *more))
    machine.judged(spec_of(statements, dims=large), dims=eval(f"dict({small})"))
