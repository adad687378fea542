import numpy as np
import pytest

from tests.report.makers import (
    LINE,
    block,
    colour,
    evaluated,
    inferred,
    noise,
    previews_of,
    regression,
    row,
    segmentation,
)
from uqmed.tasks.mask_bounds import MaskBounds

pytestmark = pytest.mark.slow


def listed(page):
    return page.locator("#table tbody th").all_text_contents()


def titles(page):
    return page.locator("#panels figcaption").all_text_contents()


def test_the_table_sorts_and_filters_from_the_keyboard(open_report):
    rows = [
        row("case10", 0.9, quality=0.3, failed=1),
        row("case9", 0.4, quality=10.0, failed=0),
        {"case_id": "unreadable", "status": "error", "message": "The file is cut short.", "quality": float("nan")},
        row("case2", 0.6, quality=2.0, failed=0),
    ]
    page = open_report(evaluated(rows, curves={"reliability": LINE}))
    assert listed(page) == ["case9", "case2", "unreadable", "case10"]
    assert "The file is cut short." in page.inner_text("#table")

    page.get_by_role("button", name="True Dice").press("Enter")
    assert listed(page) == ["case10", "case2", "case9", "unreadable"]
    page.keyboard.press("Enter")
    assert listed(page) == ["case9", "case2", "case10", "unreadable"]
    page.get_by_role("button", name="Case", exact=True).press("Enter")
    assert listed(page) == ["case2", "case9", "case10", "unreadable"]

    page.fill("#search", "CASE1")
    assert listed(page) == ["case10"]
    page.get_by_role("link", name="See why").press("Enter")
    assert listed(page) == ["unreadable"]
    page.select_option("#filter", "missed")
    assert listed(page) == ["case10"]


def test_the_viewer_steps_through_the_pages_and_says_which_cases_have_no_pictures(open_report):
    rows = [row(f"c{number}", number / 100, volume=1500, volume_lower=900, volume_upper=2100) for number in range(20)]
    page = open_report(inferred(rows), previews_of(regression(noise(1, 8, 8)), case_id="c0"))
    assert "pictures of 1 of 20 cases" in page.inner_text("#budget")
    assert titles(page) == ["Input", "Prediction", "Uncertainty (std. deviation)"]
    assert "1,500 (900 to 2,100)" in page.inner_text("#case-facts")

    page.locator("#table").get_by_role("link", name="c14").press("Enter")
    page.press("#next-case", "Enter")
    assert (page.inner_text("#case-title bdi"), page.inner_text("#count")) == ("c15", "16 to 20 of 20")
    assert (titles(page), page.inner_text("#case-notes")) == ([], "This file holds no pictures of this case.")


def test_hostile_names_stay_text(open_report):
    hostile = [
        "<script>alert(1)</script>",
        "</script><img src=x onerror=alert(2)>",
        "<!--<script>",
        "__proto__",
        "{{1}}",
    ]
    rows = [row(name, number / 10, site=name, reason=name) for number, name in enumerate(hostile)]
    findings = evaluated(
        rows, facts={hostile[0]: hostile[1]}, warnings=hostile, sites={name: {name: 1.0} for name in hostile}
    )
    page = open_report(findings, previews_of(regression(noise(1, 8, 8)), case_id=hostile[0]))
    assert listed(page) == page.locator("#review tbody th").all_text_contents() == hostile
    assert page.locator("#sites tbody th").all_text_contents() == hostile
    assert page.inner_text("#case-title bdi") == page.inner_text("#case-reason") == hostile[0]
    assert (page.locator("script").count(), page.locator("[onerror]").count()) == (2, 0)
    assert page.get_attribute("meta[http-equiv]", "content").startswith("default-src 'none'; img-src data:;")


@pytest.mark.parametrize(("affine", "corner"), [(np.diag([1, 2, 5, 1]), 5), (np.diag([-1, -2, 5, 1]), 1)])
def test_the_patients_right_is_on_the_left_and_the_slider_moves_through_slices(open_report, affine, corner):
    volume = block((8, 8, 3), (corner, corner + 2), (corner, corner + 2), (1, 2))  # right and anterior
    page = open_report(inferred([row("a", 0.1)]), previews_of(regression(volume, label=volume), affine))
    assert titles(page) == ["Input", "Prediction", "Reference", "Absolute error", "Uncertainty (std. deviation)"]
    assert (page.inner_text("#slice-name"), colour(page, "Input", 0.25, 0.25)) == ("1 of 3", [0, 0, 0])

    page.press("#slice", "ArrowRight")
    assert page.inner_text("#slice-name") == "2 of 3"
    assert [colour(page, "Input", *at)[0] for at in ((0.25, 0.25), (0.25, 0.75), (0.75, 0.25))] == [255, 0, 0]
    box = page.get_by_role("img", name="Input").bounding_box()
    assert box["width"] / box["height"] == pytest.approx(0.5, abs=0.01)


def test_errors_and_outlines_lie_on_their_voxels(open_report):
    size, rows = (10, 10), (2, 8)
    predicted, label, outer = (block(size, rows, columns) for columns in ((2, 6), (4, 8), (1, 9)))
    observation = segmentation(0 * label, 10 * predicted + 9 * outer - 10, label)
    bounds = MaskBounds(observation.prediction, {"outer": 2})
    page = open_report(inferred([row("a", 0.1)]), previews_of(observation, bounds=bounds))
    red, green, blue = range(3)
    assert [np.argmax(colour(page, "Errors", 0.5, across)) for across in (0.3, 0.5, 0.7)] == [blue, green, red]
    outlines = [colour(page, "Outlines", 0.55, across) for across in (0.1, 0.2, 0.3, 0.4)]
    assert outlines == [[0x56, 0xD4, 0xFF], [0xFF, 0xC4, 0], [0, 0, 0], [255, 255, 255]]
    assert page.get_by_label("Inner mask").count() == 0

    page.get_by_label("Outer mask").uncheck()
    assert colour(page, "Outlines", 0.55, 0.1) == [0, 0, 0]
