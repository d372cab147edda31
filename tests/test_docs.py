"""`python -m tests.test_docs` writes the table of docs/reference/options.md from the options' definitions."""

import re
from pathlib import Path

from orchestrator.options import option_fields, show
from orchestrator.options.section import owners_of, parts_for
from orchestrator.registry import OBJECTIVES

ROOT = Path(__file__).parent.parent
PAGE = ROOT / "docs/reference/options.md"
HEADER = "| Option | Group | Only for | Default | Meaning |\n|---|---|---|---|---|\n"


def only_for(name):
    """The objectives that have the option, or else those of their parts that do."""
    owners = {objective: owners_of(name, objective) for objective in OBJECTIVES}
    for objective, own in owners.items():
        if own and len(own) < sum(kind == own[0][0] for kind, *_ in parts_for(objective)):
            return [choice for _, choice in own]
    return [objective for objective, own in owners.items() if own]


def with_current_table(page):
    rows = []
    for name, field in option_fields().items():
        default = "" if field.default in (None, []) else f"`{show(field.default)}`"
        users = ", ".join(f"`{each}`" for each in only_for(name))
        cells = f"`{name}`", field.json_schema_extra["group"], users, default, field.description
        rows.append(f"| {' | '.join(cells)} |\n")
    return page.partition(HEADER)[0] + HEADER + "".join(rows)


def test_the_reference_page_lists_the_options_as_they_are():
    assert PAGE.read_text() == with_current_table(PAGE.read_text()), __doc__


def test_links_between_pages_lead_somewhere():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("recipes/*/README.md")]
    links = [(page, link) for page in pages for link in re.findall(r"\]\((?!http)([^)]+)", page.read_text())]
    assert links and [(page.name, link) for page, link in links if not leads_somewhere(page, link)] == []


def test_pages_that_the_source_names_exist():
    folders = "orchestrator", "tests", "benchmarks", "conf", "examples", "recipes"
    files = [ROOT / "Snakefile", *(file for folder in folders for file in (ROOT / folder).rglob("*"))]
    sources = [file for file in files if file.suffix in ("", ".py", ".smk", ".sh", ".yaml", ".j2")]
    named = {
        page
        for source in filter(Path.is_file, sources)
        for page in re.findall(r"\bdocs/[\w/-]+\.md(?:#[\w-]+)?", source.read_text(errors="replace"))
    }
    assert named and [page for page in named if not leads_somewhere(ROOT / "README.md", page)] == []


def test_the_readme_leads_to_every_page():
    linked = re.findall(r"\]\((docs/[^)#]+)", (ROOT / "README.md").read_text())
    assert {ROOT / link for link in linked} == set(ROOT.glob("docs/**/*.md"))


def leads_somewhere(page, link):
    file, _, anchor = link.partition("#")
    target = page.parent / file if file else page
    if not (anchor and target.exists()):
        return target.exists()
    headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
    return anchor in (re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings)


if __name__ == "__main__":
    PAGE.write_text(with_current_table(PAGE.read_text()))
