"""`python -m tests.test_docs` writes the table of docs/options.md again from the options' definitions."""

import re
from pathlib import Path

from orchestrator.options import Options, show

ROOT = Path(__file__).parent.parent
PAGE = ROOT / "docs/options.md"
HEADER = "| Option | Group | Default | Meaning |\n|---|---|---|---|\n"


def with_current_table(page):
    rows = []
    for name, field in Options.model_fields.items():
        default = "" if field.default in (None, []) else f"`{show(field.default)}`"
        rows.append(f"| `{name}` | {field.json_schema_extra['group']} | {default} | {field.description} |\n")
    return page.partition(HEADER)[0] + HEADER + "".join(rows)


def test_the_reference_page_lists_the_options_as_they_are():
    assert PAGE.read_text() == with_current_table(PAGE.read_text()), __doc__


def test_links_between_pages_lead_somewhere():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("recipes/*/README.md")]
    links = [(page, link) for page in pages for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text())]
    assert links and [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []


if __name__ == "__main__":
    PAGE.write_text(with_current_table(PAGE.read_text()))
