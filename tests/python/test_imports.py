"""The package's modules import each other in one direction, and `import tare` stays light."""

import ast
import graphlib
import sys
from pathlib import Path

import pytest
from support import output_of

import tare

ROOT = Path(tare.__file__).parents[1]
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in ROOT.glob("tare/**/*.py")
}
# Each uses only those before it.
LAYERS = ["errors", "core", "text", "hub", "archive", "array", "llm", "ranks", "retrieval", "serve"]
LAYERS += ["numpy", "torch", "sparse", "cli"]


def packages_of(module):
    return {module[:at] for at, letter in enumerate(module) if letter == "."}


def imports_of(module):
    """Those in functions and under TYPE_CHECKING too, and the packages that they run."""
    found = set()
    for node in ast.walk(ast.parse(FILES[module].read_text())):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{module} has a relative import"
            for name in (f"{node.module}.{alias.name}" for alias in node.names):
                found.add(name if name in FILES or name == "tare._native" else node.module)
    entered = set().union(*map(packages_of, found)) - packages_of(module) - {module}
    return (found | entered) & FILES.keys()


def test_no_module_is_in_an_import_cycle():
    graph = {module: imports_of(module) for module in FILES}
    assert "tare.hub.client" in graph["tare.hub"]  # It is imported inside a function.
    graphlib.TopologicalSorter(graph).prepare()


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_uses_only_those_before_it(layer):
    modules = [module for module in FILES if module.split(".")[1:2] == [layer]]
    used = {name.split(".")[1] for each in modules for name in imports_of(each) - {"tare"}}
    assert modules
    assert used <= set(LAYERS[: LAYERS.index(layer) + 1])


def test_importing_tare_imports_no_large_library():
    loaded = output_of(sys.executable, "-c", "import sys, tare; print(*sys.modules)").split()
    large = {"torch", "numpy", "tokenizers", "jinja2", "huggingface_hub", "aiohttp", "typer"}
    assert not large & set(loaded)


def test_documented_modules_need_no_import_of_their_own():
    names = "tare.retrieval.retrieval_rate, tare.ranks.follow, tare.archive.pack_bytes"
    source = f"import tare; print(*(each.__name__ for each in ({names})))"
    assert output_of(sys.executable, "-c", source) == "retrieval_rate follow pack_bytes\n"
