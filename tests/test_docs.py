"""The manual's examples run, and its links lead somewhere."""

import re
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.triton
@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    if page.name == "adopting.md" and sys.version_info < (3, 11):
        pytest.skip("transformers 5.27 needs Python 3.11")
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "example"}
    try:
        for number, example in enumerate(examples(page), 1):
            file = tmp_path / f"{page.stem}_{number}.py"  # Triton reads a kernel's source from its file
            file.write_text(example)
            exec(compile(example, file, "exec"), namespace)
        for name, test in namespace.items():
            if name.startswith("test_"):
                test()
    finally:  # an example may install the drop-in
        for name in [name for name in sys.modules if name.partition(".")[0] == "causal_conv1d"]:
            del sys.modules[name]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    prose = re.sub(r"(?s)```.*?```|`.*?`", "", page.read_text())  # kernel[grid](...) looks like a link
    for link in re.findall(r"\]\((?!https?:|#)([^)#]+)", prose):
        assert (page.parent / link).exists(), link
