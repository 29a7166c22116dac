"""The static scan of what an engine takes from its kernel libraries, on small made-up packages."""

import ast

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sparkgap.node.stack_imports import missing_names, needed_names
from sparkgap.node.stack_source import Packages
from tests.checks.launches import lay

LIBRARY = {
    "b12x/__init__.py": "from . import moe\nfrom .driver import driver",
    "b12x/driver.py": "driver = object()",
    "b12x/moe/__init__.py": "from .prepare import *",
    "b12x/moe/prepare.py": "\ufeffdef pack_new_weights(): ...\r\nif x:\r\n    A, B = 1, 2\r\ndef f():\n global LATE",
    "b12x/lazy.py": "def __getattr__(name): return load({'on_demand': 1}[name])",
    "b12x/borrowed.py": "from elsewhere import *",
    "b12x/future.py": "this is no Python (",
    "b12x/made/__init__.py": "import sys\nsys.modules['b12x.made.up'] = 1",
    "b12x/space/deep.py": "",
}


def scan(folder, source, name="vllm/glue.py", **more):
    return list(missing_names(Packages.in_folder(lay(folder, LIBRARY | {name: source} | more)), "vllm"))


@pytest.mark.parametrize(
    ("source", "missing"),
    [
        ("from b12x.moe.prepare import gone", "b12x.moe.prepare.gone"),
        ("def load():\n if on:\n  from b12x.moe import A, gone as g", "b12x.moe.gone"),
        ("import b12x.gone.deeper", "b12x.gone"),
        ("from b12x.moe import prepare as p\ndef f(): p.gone()", "b12x.moe.prepare.gone"),
        ("import b12x\nb12x.moe.gone.x", "b12x.moe.gone"),
        ("from b12x.lazy import nowhere", "b12x.lazy.nowhere"),
        ("from b12x.lazy.on_demand import x", "b12x.lazy.on_demand"),
        ("from b12x.space.deep import gone", "b12x.space.deep.gone"),
        ("try:\n from b12x import gone\nexcept ImportError as e:\n raise RuntimeError from e", "b12x.gone"),
        ("try:\n from b12x import gone\nexcept KeyError:\n pass", "b12x.gone"),
        ("try:\n def f():\n  from b12x import gone\nexcept ImportError:\n pass", "b12x.gone"),
        ("try:\n import b12x.moe\nexcept ImportError:\n pass\ndef f():\n from b12x.moe import gone", "b12x.moe.gone"),
    ],
)
def test_a_name_that_is_gone_is_found(tmp_path, source, missing):
    assert [each["name"] for each in scan(tmp_path, source)] == [missing]


@pytest.mark.parametrize(
    "source",
    [
        "from b12x.moe import pack_new_weights, B, LATE, prepare",
        "import b12x\nb12x.driver.active, b12x.__version__, b12x.moe.A.real",
        "from b12x.lazy import on_demand",
        "from b12x.borrowed import anything",
        "from b12x.future import anything",
        "from b12x.made.up import anything",
        "from flashinfer import not_installed",
        "try:\n from b12x import gone\nexcept (OSError, ImportError):\n gone = None",
        "try:\n from b12x import moe\nexcept Exception:\n from b12x import gone",
        "with contextlib.suppress(ImportError):\n from b12x import gone",
        "if TYPE_CHECKING:\n from b12x import gone",
        "if version('b12x') < '1':\n from b12x import gone",
        "import b12x\ndef f():\n if not hasattr(b12x, 'gone'): return\n b12x.gone()",
        "def load():\n from b12x import gone\ntry:\n load()\nexcept ImportError:\n pass",
        "from b12x import moe\ndef f(moe): moe.gone",
        "import b12x\nx: b12x.Gone = 1",
        "# from b12x import gone\n'from b12x import gone'",
        "from b12x import gone (",
    ],
)
def test_what_is_defined_guarded_optional_or_unknowable_is_let_be(tmp_path, source):
    assert scan(tmp_path, source) == []


@pytest.mark.parametrize("name", ["vllm/rocm_moe.py", "vllm/models/amd/model.py", "vllm/tests/test_moe.py"])
def test_code_that_a_spark_never_runs_is_let_be(tmp_path, name):
    assert scan(tmp_path, "from b12x import gone", name) == []


def test_a_compiled_module_may_define_anything(tmp_path):
    assert scan(tmp_path, "from b12x._C import op", **{"b12x/_C.cpython-312-aarch64-linux-gnu.so": b""}) == []


def test_a_renamed_and_a_moved_name_are_both_suggested(tmp_path):
    found = scan(tmp_path, "from b12x.moe.prepare import pack_old_weights\nfrom b12x.fused import pack_new_weights")
    assert {each["line"]: each["alike"] for each in found} == {n: ["b12x.moe.prepare.pack_new_weights"] for n in (1, 2)}


def test_an_editable_install_is_followed(tmp_path):
    lay(tmp_path, {"site/e.pth": f"import x\n{tmp_path}/src\n", "src/vllm/a.py": "from b12x import gone"})
    assert len(list(missing_names(Packages.in_folder(lay(tmp_path / "site", LIBRARY)), "vllm"))) == 1


@given(st.lists(st.sampled_from(["if x:", "for a in b:", "with a:", "class A:", "while x:", "def f():"]), max_size=6))
def test_an_import_is_needed_at_any_depth_unless_it_is_tried(blocks):
    def names(*lines):
        text = "\n".join(" " * depth + block for depth, block in enumerate(blocks))
        text += "".join(f"\n{' ' * len(blocks)}{line}" for line in lines)
        return [need.name for need in needed_names(ast.parse(text))]

    assert names("from b12x import a") == ["b12x.a"]
    assert names("try: from b12x import a", "except ImportError: pass") == []
