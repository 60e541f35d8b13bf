"""The import graph of the package."""

from graphlib import TopologicalSorter

import grimp


def test_no_modules_import_each_other():
    """Imports inside functions and under `TYPE_CHECKING` count too."""
    graph = grimp.build_graph("retrodict", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    assert "retrodict.inference.pipeline" in imports["retrodict.api.invert"]
    TopologicalSorter(imports).prepare()  # raises `CycleError`, which lists the cycle
