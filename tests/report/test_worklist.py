import numpy as np
import pytest

from tests.report.makers import block, case_of, colour, of_structures, previews_of, stored, unit
from uqmed.structures.colours import colour_of
from uqmed.structures.rows import LESIONS

pytestmark = pytest.mark.slow

SIZE, NAMES = (20, 20, 20), ["kidney_right", "kidney_left"]
RIGHT, LEFT = (block(SIZE, across, (5, 15), (5, 15)) for across in ((12, 18), (2, 8)))
BLACK = [0, 0, 0]


def opened(open_report, observation, *units, names=NAMES, **cells):
    findings = of_structures([case_of("a", *units, **cells)], names)
    return open_report(findings, previews_of(observation, np.eye(4), units=units))


def cell(page, name):
    return page.locator(f"#worklist td a[title^='{name}:']")


def title(page):
    return page.locator("#case-title bdi").all_text_contents()


def test_the_worst_structure_orders_the_cases_and_a_button_steps_through_all_doubts(open_report):
    rows = [
        case_of("good", unit(0), unit(1)),
        {"case_id": "unreadable", "status": "error", "message": "The file is cut short.", "decision": "review"},
        case_of("middling", unit(0, 0.55), unit(1, 0.5)),
        case_of("one_bad", unit(0, 0.99), unit(1, 0.3)),
        case_of("missing", unit(0, finding="It is missing."), unit(1, 0.99)),
    ]
    page = open_report(of_structures(rows, NAMES))
    order = page.locator("#worklist tbody th").all_text_contents()
    assert order == ["missing", "one_bad", "middling", "unreadable", "good"]
    assert page.locator("#worklist td a").all_text_contents() == ["!", "99", "99", "30", "55", "50", "90", "90"]
    assert "The file is cut short." in page.inner_text("#worklist")

    seen = [title(page)]
    for _ in range(3):
        page.click("#next-structure")
        seen.append(title(page))
    right, left = NAMES
    assert seen == [[right, "missing"], [left, "one_bad"], [left, "middling"], [right, "middling"]]
    assert page.get_attribute("#next-structure", "aria-disabled") == "true"


def test_one_click_shows_a_structure_in_three_planes_in_its_own_colour(open_report):
    numbers = {"dice_lower": 0.41, "usual_dice": 0.8, "margin_in_mm": 2, "margin_out_mm": 3}
    page = opened(open_report, stored(SIZE, RIGHT, LEFT), unit(0, 0.2), unit(1, 0.6, **numbers))
    cell(page, "kidney_left").click()
    assert (title(page), page.inner_text("#case-reason")) == (["kidney_left", "a"], "The reason to review s1.")
    shown = page.locator("#case-facts dd").all_text_contents()
    assert shown == ["0.600", "0.800", "0.410", "100 mm³", "2 mm in, 3 out"]
    captions = [words.split()[0] for words in page.locator("#planes figcaption").all_text_contents()]
    assert captions == ["Axial", "Coronal", "Sagittal"]
    # The patient's left is on the right of the screen, and the other kidney is only tinted.
    assert colour(page, "Axial", 0.3, 0.9) == colour(page, "Coronal", 0.3, 0.6) == list(colour_of(1))
    assert colour(page, "Axial", 0.5, 0.25) == pytest.approx(np.multiply(colour_of(0), 0x48 / 255), abs=2)
    assert page.locator("#planes-legend a").all_text_contents() == ["kidney_right"]


def test_a_swap_shows_in_the_colours(open_report):
    page = opened(open_report, stored(SIZE, LEFT, RIGHT, labels=[RIGHT, LEFT]), unit(0), unit(1))
    on_the_right = [tuple(colour(page, panel, 0.5, 0.1)) for panel in ("Reference", "Prediction")]
    assert on_the_right == [colour_of(0), colour_of(1)]
    assert page.locator("#names a").all_text_contents() == NAMES


def test_what_nobody_annotated_is_no_error(open_report):
    page = opened(open_report, stored(SIZE, RIGHT, LEFT, labels=[None, 0 * LEFT]), unit(0), unit(1))
    assert colour(page, "Errors", 0.5, 0.25) == BLACK != colour(page, "Errors", 0.5, 0.75)


def test_lesions_are_listed_with_their_structure(open_report):
    lesion = {
        "structure": NAMES[1],
        "lesion": 1,
        "status": "predicted",
        "decision": "doubt",
        "chance": 0.4,
        "volume": 9,
    }
    page = opened(open_report, stored(SIZE, RIGHT, LEFT), unit(0), unit(1, 0.5), **{LESIONS: [lesion]})
    shown = page.locator("#case-lesions td").all_text_contents()
    assert shown == ["kidney_left 1", "predicted", "doubt", "40%", "9 mm³"]
    cell(page, "kidney_right").click()
    assert page.inner_text("#case-lesions") == ""


def test_hostile_names_of_structures_stay_text(open_report):
    hostile = ["</script><img src=x onerror=alert(1)>", '"><b onmouseover=alert(2)>__proto__']
    units = [unit(at, finding=name, structure=name) for at, name in enumerate(hostile)]
    page = opened(open_report, stored(SIZE, RIGHT, LEFT), *units, names=hostile, reason=hostile[0])
    assert page.locator("#worklist thead span").all_text_contents() == hostile
    assert page.locator("#structure option").all_text_contents() == ["all", *hostile]
    assert [title(page)[0], page.inner_text("#planes-legend a")] == hostile
    assert (page.locator("script").count(), page.locator("[onerror], [onmouseover]").count()) == (2, 0)


def test_105_structures_fit_the_screen_a_page_at_a_time(open_report):
    names = [f"vertebra_{at}" for at in range(105)]
    rows = [
        case_of(f"p{number}", *(unit(at, number / 100 if at == 104 - number else 0.9) for at in range(105)))
        for number in range(30)
    ]
    page = open_report(of_structures(rows, names))
    assert page.locator("#worklist td a").count() == 20 * 105
    assert page.locator("#worklist").bounding_box()["width"] <= page.locator("#review").bounding_box()["width"]
    assert page.locator("#worst tbody th").first.inner_text() == "s104"

    page.click("#next-work")
    page.locator("#worklist a.review").last.click()
    assert title(page) == ["vertebra_75", "p29"]
