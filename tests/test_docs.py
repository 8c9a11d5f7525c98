"""The README and the manual: their code runs, their links lead somewhere, and their tables match the code."""

import inspect
import operator
import re
from pathlib import Path

import numpy as np
import pytest

import fusee
from fusee.ir import layout
from fusee.ir.plan import launches
from fusee.programs import dispatcher
from fusee.tracing import context, length
from fusee.values import trees

ROOT = Path(__file__).parents[1]
PAGES = sorted(
    path.relative_to(ROOT).as_posix() for each in (".", "docs", "examples") for path in (ROOT / each).glob("*.md")
)
WITH_CODE = "guide products streams assertions determinism reuse transformations architecture".split()
MANUAL = ["README.md", *(f"docs/{name}.md" for name in WITH_CODE)]
NEEDS_GPU = "# Needs a GPU."  # the first line of such a block
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def read(page):
    return (ROOT / page).read_text()


def run_blocks(page, with_gpu):
    """A page's blocks run in order and share their names."""
    text, namespace = read(page), {"__name__": "page"}
    blocks = [block for block in FENCED.finditer(text) if block[1] == "python"]
    assert blocks
    for block in blocks:
        if with_gpu or not block[2].startswith(NEEDS_GPU):
            padding = "\n" * text.count("\n", 0, block.start(2))  # so that errors give the page's own line
            exec(compile(padding + block[2], ROOT / page, "exec"), namespace)


@pytest.mark.parametrize("page", MANUAL)
def test_the_code_runs(page):
    run_blocks(page, with_gpu=False)


@pytest.mark.gpu
@pytest.mark.parametrize("page", [page for page in MANUAL if NEEDS_GPU in read(page)])
def test_the_gpu_code_runs(page):
    run_blocks(page, with_gpu=True)


def test_the_readme_prints_what_it_says(capsys):
    run_blocks("README.md", with_gpu=False)
    assert f"  # {capsys.readouterr().out.splitlines()[0]}\n" in read("README.md")


def anchors(path):
    headings = re.findall(r"(?m)^#+ (.*)", FENCED.sub("", path.read_text()))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    prose = re.sub(r"`[^`\n]*`", "", FENCED.sub("", read(page)))
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", prose) if "://" not in link]


@pytest.mark.parametrize("page", PAGES)
def test_relative_links_resolve(page):
    for link in links(page):
        name, _, anchor = link.partition("#")
        target = (ROOT / page).parent / name if name else ROOT / page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_lists_every_page():
    assert {page for page in PAGES if "/" in page} <= set(links("README.md"))


def test_the_architecture_page_names_real_files():
    paths = re.findall(r"`(\w+/[\w/.]*)`", read("docs/architecture.md"))
    assert paths and not [path for path in paths if not (ROOT / path).exists()]


def test_the_architecture_page_shows_real_output(monkeypatch, capsys):
    monkeypatch.setenv("FUSEE_DUMP", "all")
    run_blocks("docs/architecture.md", with_gpu=False)
    printed = "".join(capsys.readouterr())
    walk = read("docs/architecture.md").partition("\n## One call")[2].partition("\n## ")[0]
    shown = [line.strip() for kind, block in FENCED.findall(walk) if kind != "python" for line in block.splitlines()]
    assert len(shown) > 40 and not [line for line in shown if line != "..." and line not in printed]


def reference_entries():
    """Each name in the first column, with its parameters if it shows them."""
    return dict(re.findall(r"(?m)^\| `([\w.]+)(\(.*?\))?` \|", read("docs/api.md")))


def test_the_reference_has_every_name_that_is_not_numpys():
    listed = {name for name in reference_entries() if "." not in name}
    assert {name for name in fusee.__all__ if not hasattr(np, name)} <= listed <= set(fusee.__all__)


def test_the_reference_has_the_real_signatures():
    for name, shown in reference_entries().items():
        value = operator.attrgetter(name)(fusee)
        if shown:
            parameters = inspect.signature(value).parameters.values()
            bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
            assert shown.replace('"', "'") == str(inspect.Signature(bare)), name


def test_the_guide_gives_each_errors_other_types():
    rows = dict(re.findall(r"(?m)^\| `(\w+Error)` \| (.*?) \|", read("docs/guide.md")))
    for name in fusee.__all__:
        if name.endswith("Error") and name != "FuseeError":
            others = [base.__name__ for base in getattr(fusee, name).__bases__ if base is not fusee.FuseeError]
            assert re.findall(r"\w+", rows[name]) == others


def test_the_guide_gives_the_real_limits():
    stated = re.findall(r"(?m)\| ([\d,]+) \|$", read("docs/guide.md").partition("\n## Limits")[2])
    assert [int(number.replace(",", "")) for number in stated] == [
        layout.MOST_AXES,
        trees.MOST_DEPTH,
        context.MOST_NESTING,
        length.MOST_OPERATIONS,
        length.MOST_LIGHT_STEPS,
        launches.MOST_DISTINCT_KERNELS,
        dispatcher.MOST_PROGRAMS,
    ]
