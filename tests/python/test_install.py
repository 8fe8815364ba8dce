"""What users install: a wheel, and the CMake package."""

import json
import re
import sys
from pathlib import Path

import pytest
from support import output_of, tree

import tare
from tare import _native

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(_native.__file__).resolve().parents[1]
pytestmark = pytest.mark.skipif(
    not (BUILD / "CMakeCache.txt").exists(), reason="needs the build that `make test` makes"
)


@pytest.fixture(scope="module")
def expected(ids_folder):
    return tare.LLM(ids_folder).generate([1, 2, 3], temperature=0, max_tokens=32).tokens


def test_an_installed_package_builds_the_example(tmp_path, ids_folder, expected):
    prefix, build = tmp_path / "prefix", tmp_path / "build"
    output_of("cmake", "--install", BUILD, "--prefix", prefix)
    output_of("cmake", "-S", ROOT / "examples", "-B", build, f"-DCMAKE_PREFIX_PATH={prefix}")
    output_of("cmake", "--build", build)
    assert list(map(int, output_of(build / "generate", ids_folder, 1, 2, 3).split())) == expected
    assert output_of(build / "fuse").endswith("10 launches instead of 37\nthe colours are equal\n")


def test_a_wheel_runs_on_its_own_libraries(tmp_path, ids_folder, expected):
    # With the same settings as the build at hand, ccache has every object already.
    shared = r"^(TARE_CUDA(?:_LOCAL)?|CMAKE_(?:CXX|CUDA)_COMPILER):\w+=(?!NOTFOUND)(.+)"
    cached = re.findall(shared, (BUILD / "CMakeCache.txt").read_text(), re.MULTILINE)
    settings = [f"-Ccmake.define.{name}={value}" for name, value in cached]
    settings.append(f"-Cbuild-dir={BUILD.parent / 'wheel'}")
    pip, site = [sys.executable, "-m", "pip"], tmp_path / "site"
    output_of(*pip, "wheel", ROOT, "--no-deps", "--no-build-isolation", "-w", tmp_path, *settings)
    [wheel] = tmp_path.glob("tare_llm-*.whl")
    output_of(*pip, "install", wheel, "--no-deps", "--no-index", "--target", site)

    [module] = site.glob("tare/_native*.so")
    assert "class EngineOptions:" in (site / "tare/_native.pyi").read_text()
    assert tree(site / "tare/serve/static") == tree(ROOT / "python/tare/serve/static")
    links = re.findall(r"(\S+) => (\S+)", output_of("ldd", module))
    outside = {name.split(".")[0] for name, path in links if not Path(path).is_relative_to(site)}
    assert outside <= {f"lib{n}" for n in ("c", "m", "dl", "rt", "pthread", "gcc_s", "stdc++")}

    # -S leaves out the hook that would import the checkout's package instead.
    python = [sys.executable, "-S"]
    path = [str(site), *(folder for folder in sys.path if folder.endswith("-packages"))]
    away = {"cwd": tmp_path, "env": {"PYTHONPATH": ":".join(path)}}
    where = output_of(*python, "-c", "import tare; print(tare._native.__file__)", **away)
    assert Path(where.strip()) == module
    flags = ["--ids", "--temperature=0", "--max-tokens=32", "--json"]
    found = output_of(*python, site / "bin/tare", "run", ids_folder, "1 2 3", *flags, **away)
    assert json.loads(found)["tokens"] == expected
