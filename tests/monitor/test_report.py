import json

import pytest

from orchestrator.experiment.paths import Experiment
from orchestrator.monitor.report import render_report, write_report
from orchestrator.monitor.run_state import look_at
from orchestrator.options import Options
from tests.monitor.browser import DESKTOP, PHONE, chromium, open_page

SCRIPT = "<script>alert(1)</script>"

# The texts that are too small, beyond the screen's edge, or on top of a neighbour.
ILLEGIBLE = """() => [...document.querySelectorAll("main *")].filter(element => {
    if (element.children.length || !element.textContent || element.closest("svg")) return false
    if (!element.checkVisibility()) return false
    const box = element.getBoundingClientRect(), next = element.nextElementSibling?.getBoundingClientRect()
    const collides = element.matches(".axis span, .plot span") && element.nextElementSibling?.matches("span")
        && box.right > next.left && box.top < next.bottom && box.bottom > next.top
    const outside = !element.closest(".scroll") && (box.left < 0 || box.right > innerWidth)
    return parseFloat(getComputedStyle(element).fontSize) < 12 || outside || collides
}).map(element => element.textContent)"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


def view(browser, path, width):
    page = open_page(browser, path, width)
    page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
    assert page.complaints == [] and page.requests_made == [path.resolve().as_uri()]
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.evaluate(ILLEGIBLE) == []
    return page


def test_a_real_run_is_legible_and_its_transcripts_stay_text(browser, finished):
    text = finished.directory / "data/test/text"
    first, *others = text.read_text().splitlines()
    text.write_text("\n".join([f"{first} {SCRIPT} {'long' * 40}", *others, ""]))
    assert "report.all" in finished.run_here()
    for width in (PHONE, DESKTOP):
        page = view(browser, finished.exp / "report.html", width)
        assert page.locator("script").count() == 0 and page.get_by_text(SCRIPT, exact=True).is_visible()
    assert page.locator(".verdict").text_content() == look_at(finished.exp).verdict.text
    assert page.locator(".chart b").all_inner_texts() == ["Objective", "Jobs", "Learning rate"]
    versions = json.loads((finished.exp / "environment.json").read_text())["versions"]
    assert f"torch\n{versions['torch']}" in page.inner_text("main") and "hidden_dim\n16" in page.inner_text(
        "main"
    )


def test_26_000_jobs_make_a_small_page_on_which_single_jobs_can_be_seen(browser, long_experiment, tmp_path):
    status, path = look_at(long_experiment.root), tmp_path / "report.html"
    path.write_text(render_report(status))
    assert status.usage.jobs > 26_000 and path.stat().st_size < 300_000
    for width in (PHONE, DESKTOP):
        page = view(browser, path, width)
        for tab, job in (("Start", "0.1"), ("Middle", "1250.1"), ("Latest", "2499.18")):
            bar = page.locator(f'.job[title^="job {job}:"]')
            page.get_by_text(tab, exact=True).click()
            assert bar.is_visible() and bar.bounding_box()["width"] > 15
            assert page.locator(".panel:visible").count() == 1


def test_options_stay_text_too(finished):
    write_report(Experiment(finished.exp), Options(lm="<script>.arpa"), ["test"])
    page = (finished.exp / "report.html").read_text()
    assert "&lt;script&gt;.arpa" in page and "<script>" not in page
