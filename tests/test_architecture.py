"""The structure that docs/architecture.md describes."""

import ast
import graphlib
import re
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import convops
from convops.core.schemas import PRIMITIVES, SCHEMAS
from convops.dispatch import plans
from convops.testing import sample_inputs
from convops.testing.compare import tensors_in
from tests.mutants import FAULTS

PACKAGE = Path(convops.__file__).parent
ARCHITECTURE = Path(__file__).parents[1] / "docs" / "architecture.md"


def modules():
    for path in sorted(PACKAGE.rglob("*.py")):
        yield path.relative_to(PACKAGE), ast.parse(path.read_text())


def imported_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_a_folder_imports_only_those_below_it():
    levels = {name.rstrip("/"): level for level, row in enumerate(table("The tree")) for name in row[0]}
    root = levels.pop("convops")
    assert set(levels) == {path.parent.name for path in PACKAGE.glob("*/__init__.py")}
    for path, tree in modules():
        own = path.parts[0]
        for name in imported_names(tree):
            package, part, *_ = [*name.split("."), ""]
            # The Metal families' trial is the one use of the reference outside the tests and the tools.
            if package != "convops" or part == own or (path.name, part) == ("trial.py", "testing"):
                continue
            if own in levels:
                assert levels.get(part, root) > levels[own], (path, name)
            else:  # the root may reach up for what it loads on demand, and `__init__` names compat/
                assert part not in ("tools", "testing"), (path, name)
                assert part != "compat" or own == "__init__.py", (path, name)


def test_no_imports_run_in_a_circle():
    """Those inside a function, or for the type checker alone, count too."""
    trees = {
        ".".join(("convops", *path.with_suffix("").parts)).removesuffix(".__init__"): tree
        for path, tree in modules()
    }
    imports = {
        module: {name if name in trees else name.rpartition(".")[0] for name in imported_names(tree)}
        for module, tree in trees.items()
    }
    graphlib.TopologicalSorter(imports).prepare()  # raises CycleError, which names the circle


def test_the_root_holds_few_files():
    assert len([path for path in PACKAGE.iterdir() if path.is_file()]) <= 12


def test_the_reference_shares_no_code_and_calls_no_convolution():
    for path in (PACKAGE / "testing" / "oracle").glob("*.py"):
        ours = [name for name in imported_names(ast.parse(path.read_text())) if name.startswith("convops")]
        assert all(name.startswith("convops.testing.oracle") for name in ours), path
        assert not re.search(r"\b(F|torch)\.(conv|ops\.\w+\.\w|fft)", path.read_text()), path


def test_private_apis_and_registration_have_one_home_each():
    # One registers nothing; the other is a rule for a tracing mode that is too slow to import.
    elsewhere = ("torch.library.opcheck", "torch.library.register_torch_dispatch")
    private = re.compile(r"(torch|triton)(\.\w+)*\._(?!_)")
    for path, tree in modules():
        attributes = [ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
        for name in [*imported_names(tree), *attributes]:
            if match := private.match(name):
                assert path.name == f"{match[1]}_private.py", (path, name)
            if name.startswith("torch.library.") and name not in elsewhere:
                assert path.name in ("registry.py", "torch_private.py"), (path, name)


def test_only_files_of_kernels_escape_mypy():
    for path, tree in modules():
        if "mypy: ignore-errors" in (PACKAGE / path).read_text():
            functions = [node for node in tree.body if isinstance(node, ast.FunctionDef)]
            assert all("triton." in ast.unparse(node).partition("def ")[0] for node in functions), path


def test_no_two_cuda_classes_share_a_name():
    trees = [tree for path, tree in modules() if path.parts[0] == "cuda"]
    names = [node.name for tree in trees for node in tree.body if isinstance(node, ast.ClassDef)]
    assert not {name for name in names if names.count(name) > 1}


def test_the_public_names():
    convolutions = {f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)}
    sequences = {"causal_conv1d", "causal_conv1d_update", "fft_conv1d"}
    streams = {"stream", "stream_conv", "stream_conv_transpose"}
    assert set(convops.__all__) == convolutions | sequences | streams | {
        "explain",
        "use_kernel",
        "convert",
        "revert",
        "nn",
    }


def table(heading):
    """A table's rows, each cell as the names that it has in backticks."""
    section = ARCHITECTURE.read_text().split(f"# {heading}\n")[1].split("\n#")[0]
    rows = [line.strip("|").split("|") for line in section.splitlines() if line.startswith("| `")]
    return [[re.findall(r"`([^`]+)`", cell) for cell in row] for row in rows]


class Primitives(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "convops":
            self.seen.add(func.overloadpacket.__name__)
        return func(*args, **(kwargs or {}))


def test_the_table_of_public_ops_is_true():
    documented = {
        name: (set(forward), set(backward))
        for names, forward, backward in table("Public ops")
        for name in names
    }
    actual = {}
    for name in {name.partition(".")[0] for name in SCHEMAS} - set(PRIMITIVES):
        forward, backward = Primitives(), Primitives()
        for args, kwargs in sample_inputs(name, "meta", requires_grad=True):
            with forward:
                output = tensors_in(getattr(convops, name)(*args, **kwargs))[0]
            if output.requires_grad:
                with backward:
                    output.sum().backward()
        actual[name] = forward.seen, backward.seen
    assert documented == actual


@pytest.mark.triton
def test_the_table_of_primitives_is_true():
    rows = table("Primitives")
    assert [row[0][0] for row in rows] == list(PRIMITIVES)
    for (name,), keys, *families in rows:
        for device, documented in zip(("cuda", "mps", "cpu"), families, strict=True):
            assert documented == [
                family.name for family in plans.BACKENDS[device].families() if name in family.ops
            ]
        assert "Autograd" in keys
        for key in (*keys, "CUDA", "MPS", "CPU", "Meta"):
            assert torch._C._dispatch_has_kernel_for_dispatch_key(f"convops::{name}", key), (name, key)


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.name)
def test_each_planted_fault_still_has_its_place(fault):
    assert (PACKAGE / fault.file).read_text().count(fault.right) == 1
