"""Each kind of report, as a reader meets it in Chromium."""

import re
import shutil

import pytest

from dialac_jax.results.traces import Film
from tests.report.pages import AWKWARD, KINDS, reported
from tests.support import stored

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="Chromium is not on PATH")]

LAPTOP, PHONE, A4_TEXT = 1280, 360, 680
UNFOLD = "document.querySelectorAll('details').forEach(fold => fold.open = true)"
OVERFLOW = "document.documentElement.scrollWidth - document.documentElement.clientWidth"
PIXELS = "canvas => canvas.toDataURL()"


@pytest.fixture(scope="module")
def browser():
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu"])


@pytest.fixture
def opened(browser, tmp_path_factory, tmp_path):
    """Opens a copy that has nothing beside it. No script may fail, and nothing may be fetched."""
    pages, faults = [], []

    def open_page(kind, width=LAPTOP, **options):
        alone = shutil.copy(reported(kind, tmp_path_factory) / "report.html", tmp_path / "a.html")
        pages.append(page := browser.new_page(viewport={"width": width, "height": 800}, **options))
        page.on("pageerror", faults.append)
        page.on("request", lambda r: r.url == alone.as_uri() or faults.append(r.url))
        page.goto(alone.as_uri())
        return page

    yield open_page
    for page in pages:
        page.close()
    assert [fault for fault in faults if not str(fault).startswith(("data:", "blob:"))] == []


@pytest.mark.parametrize("width", [LAPTOP, PHONE])
@pytest.mark.parametrize("kind", KINDS)
def test_nothing_overflows_and_every_link_leads_somewhere(opened, kind, width):
    page = opened(kind, width)
    ids = page.eval_on_selector_all("[id]", "all => all.map(node => node.id)")
    targets = page.eval_on_selector_all("a", "all => all.map(a => a.getAttribute('href'))")
    assert len(ids) == len(set(ids))
    assert {target.removeprefix("#") for target in targets} <= set(ids)
    page.locator("header a.evidence").first.click()
    assert 0 <= page.locator("#table-agents table").bounding_box()["y"] < 800
    page.evaluate(UNFOLD)
    assert page.evaluate(OVERFLOW) == 0
    assert page.locator("figure:not(:has(figcaption))").count() == 0
    assert page.evaluate("[...document.images].every(image => image.naturalWidth && image.alt)")
    assert not re.search(
        r"\bnan\b|\bNone\b|[−-]0(\.0+)?(?![.\d])", page.inner_text("#perturbations")
    )


@pytest.mark.parametrize("kind", KINDS)
def test_no_table_is_cut_off_on_a4_and_paper_is_never_dark(opened, kind):
    page = opened(kind, A4_TEXT, color_scheme="dark")
    background = "getComputedStyle(document.body).backgroundColor"
    assert page.evaluate(background) == "rgb(20, 20, 20)"
    page.emulate_media(media="print")
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    assert page.locator("#table-harm table").is_visible()
    assert (page.evaluate(OVERFLOW), page.evaluate(background)) == (0, "rgb(255, 255, 255)")


def test_a_row_keeps_its_name_while_its_table_scrolls_on_a_phone(opened):
    table = opened("run", PHONE).locator("#table-overview .scroll")
    name, last = table.locator("tbody th").first, table.locator("tbody tr td:last-child").first
    before = name.bounding_box()["x"], last.bounding_box()["x"]
    table.evaluate("node => node.scrollLeft = node.scrollWidth")
    assert name.bounding_box()["x"] == before[0]
    assert last.bounding_box()["x"] < PHONE < before[1]


def test_the_first_screen_has_the_score_and_the_first_perturbation(opened):
    page = opened("run")
    assert "The agent has a mean score of" in page.inner_text("header")
    row = page.locator("#table-overview tbody tr").first
    assert row.bounding_box()["y"] < 750
    row.locator("a").click()
    assert page.locator("#perturbation-1").is_visible()


@pytest.mark.parametrize("width", [LAPTOP, PHONE])
def test_what_is_saved_from_the_page_is_the_file_in_the_folder(opened, tmp_path_factory, width):
    page, folder = opened("run", width), reported("run", tmp_path_factory)
    page.evaluate(UNFOLD)
    for path in (
        "tables/overview.csv",
        "tables/harm.tex",
        "figures/figure4.pdf",
        "figures/gaps.csv",
    ):
        name = path.partition("/")[2]
        with page.expect_download() as download:
            page.locator(f"[data-save='{name}']").press("Enter")
        assert download.value.suggested_filename == name
        assert download.value.path().read_bytes() == (folder / path).read_bytes()
    offered = page.eval_on_selector_all("[data-save]", "all => all.map(x => x.dataset.save)")
    on_disk = (*folder.glob("tables/*"), *folder.glob("figures/*"))
    assert sorted(offered) == sorted(path.name for path in on_disk if path.suffix != ".png")


def test_a_table_prints_alone(opened):
    page = opened("run")
    page.evaluate("() => { window.print = () => {}; }")
    page.click("#table-overview [data-print]")
    page.emulate_media(media="print")
    assert page.locator("table:visible").count() == 1
    page.evaluate("dispatchEvent(new Event('afterprint'))")
    assert page.locator("table:visible").count() > 1


@pytest.mark.parametrize("width", [LAPTOP, PHONE])
def test_the_player_steps_pauses_and_tells_the_actions(opened, tmp_path_factory, width):
    page = opened("run", width)
    film = stored(reported("run", tmp_path_factory), "fgsm-film", Film)
    screen, status = page.locator("[data-side=perturbed]"), page.locator("[data-status]")
    page.select_option("#player select", label="fgsm")
    assert status.inner_text() == "Step 30. Both sides show the same moment of one game."
    assert (before := film.unperturbed_action[0]) != (after := film.perturbed.action[0])
    assert f"action {after}, in place of action {before}" in screen.inner_text()

    page.wait_for_timeout(200)
    first = screen.locator("canvas").evaluate(PIXELS)
    page.press("[data-move='1']", "Enter")
    assert re.match(r"Step 31\. The two sides are different games.* step 30", status.inner_text())
    page.wait_for_timeout(200)
    assert screen.locator("canvas").evaluate(PIXELS) != first
    page.press("[type=range]", "End")
    assert status.inner_text().startswith("Step 37.")

    page.select_option("#player select", label=AWKWARD)  # Noise of size 0.
    assert status.inner_text() == "Step 37. Both sides show the same moment of one game."
    page.press("[data-play]", "Space")
    page.wait_for_function("document.querySelector('[type=range]').value != 7")
    page.press("[data-play]", "Space")
    paused = status.inner_text()
    page.wait_for_timeout(400)
    assert status.inner_text() == paused


def test_a_film_without_actions_does_not_claim_to_be_one_game(opened):
    page = opened("released")
    page.click("[data-move='1']")
    assert "may be different games" in page.inner_text("[data-status]")
