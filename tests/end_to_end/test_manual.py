import re
from pathlib import Path

import pytest

from support import ROOT, command

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def python_of(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))


@pytest.mark.parametrize("page", list(filter(python_of, PAGES)), ids=lambda page: page.name)
def test_the_python_of_a_page_runs_and_its_experiments_build(page):
    Path("page.py").write_text(python_of(page) + "\nfrom rebec.experiments import TinyLm")
    name = [*re.findall(r"class (\w+Lm)\(", python_of(page)), "TinyLm"][0]
    assert command("show", f"--exp=page.py:{name}", "--json").json["parameters"] > 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([\w./]+)#?([\w-]*)\)", page.read_text()):
        headings = re.findall(r"^#+ (.*)", (page.parent / target).read_text(), re.MULTILINE)
        assert not anchor or anchor in [heading.lower().replace("`", "").replace(" ", "-") for heading in headings]
