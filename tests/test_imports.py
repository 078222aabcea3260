"""The modules can be read in an order in which each needs only those before it."""

from graphlib import CycleError, TopologicalSorter

import grimp

PACKAGE = "bwgen"


def circle_in(graph, package):
    """Modules of the package that each import the next, back to the first; empty if there are none.

    `from package import module` counts as an import of the module alone, so an `__init__` that re-exports
    its own modules is in no circle unless one of them takes a name from it.
    """
    modules = sorted({package} | graph.find_descendants(package))
    importers = {module: sorted(graph.find_modules_that_directly_import(module)) for module in modules}
    try:
        TopologicalSorter(importers).prepare()
    except CycleError as error:
        return error.args[1]
    return []


def graph_of(package):
    """With the imports under TYPE_CHECKING, and those inside functions."""
    return grimp.build_graph(package.partition(".")[0], exclude_type_checking_imports=False, cache_dir=None)


def test_no_module_is_in_an_import_circle():
    circle = circle_in(graph_of(PACKAGE), PACKAGE)
    assert not circle, " imports ".join(circle)


def test_type_checking_and_lazy_imports_can_close_a_circle_and_re_exports_do_not(tmp_path, monkeypatch):
    package = tmp_path / "circular"
    package.mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    (package / "__init__.py").write_text("from circular.upper import run\n")
    (package / "upper.py").write_text("from circular import lower\n")

    def circle_with(lower):
        (package / "lower.py").write_text(lower)
        return set(circle_in(graph_of("circular"), "circular"))

    both = {"circular.lower", "circular.upper"}
    assert circle_with("") == set()
    assert circle_with("if TYPE_CHECKING:\n    from circular.upper import run\n") == both
    assert circle_with("def later():\n    from circular.upper import run\n") == both
    assert circle_with("from circular import run\n") == both | {"circular"}
