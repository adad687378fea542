"""Measure the report's size, the time that Chromium takes to open it, and the cost of drawing its pictures.

    python scripts/benchmark_report.py [--patients 200] [--structures 105] [--cases 5000] [--keep FOLDER]

All data are simulated. The first report is of patients with many structures, and the others are of cases with one map.
The images are noisy, and so compress badly. The exit status is 1 beyond 30 MB or 3 s.
"""

import argparse
import shutil
import statistics
import tempfile
import time
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from playwright.sync_api import sync_playwright

from uqmed.calibration.triage import Triage, TriageRule
from uqmed.inferers.as_stored import AsStoredInferer, StoredOutputs
from uqmed.inferers.predictions import CategoricalPrediction, ContinuousPrediction
from uqmed.metrics.observation import Observation
from uqmed.report import Previews, render_report
from uqmed.report.cases import worst_expected
from uqmed.structures import Annotation, Mask, Structures
from uqmed.structures.rows import STRUCTURES, Row
from uqmed.structures.shapes import Space
from uqmed.summary import Findings
from uqmed.summary.structures import by_structure, table_of
from uqmed.tasks import Segmentation
from uqmed.tasks.base import Bounds
from uqmed.tasks.mask_bounds import MaskBounds

MAX_BYTES, MAX_SECONDS = 30_000_000, 3.0
BODY, SPACING = (256, 256, 300), 1.5  # a trunk, in voxels and millimetres
THRESHOLD = 0.8  # of the expected Dice, which sends about one structure in six to review

Case = tuple[Observation, Bounds]
Run = tuple[Findings, Previews, float]  # with the seconds that drawing took for a case


def blob(size: tuple[int, ...]) -> torch.Tensor:
    """Positive in an ellipsoid in the middle of the grid."""
    axes = torch.meshgrid(*(torch.linspace(-1, 1, side).square() for side in size), indexing="ij")
    return (0.2 - sum(axes, torch.zeros(())))[None, None] * 40


def segmentation(channels: int, *size: int) -> Case:
    logits = blob(size)
    image = logits.sigmoid() + 0.1 * torch.randn(1, channels, *size)
    prediction = CategoricalPrediction(features=torch.zeros(1, 1), logits=logits, plain_logits=logits, exclusive=False)
    reduced = Segmentation().reduced(prediction)
    # A run has computed these for the case's scores by the time that it is drawn.
    _ = reduced.masks, reduced.uncertainty
    label = Annotation([Mask.of((logits > 1)[0, 0].numpy())], size)
    return Observation(reduced, image, label), MaskBounds(reduced, {"inner": 2, "outer": 2})


def regression(*size: int) -> Case:
    image, mean, label = (blob(size).sigmoid() + 0.05 * torch.randn(1, 1, *size) for _ in range(3))
    prediction = ContinuousPrediction(features=torch.zeros(1, 1), mean=mean, std=0.1 * mean.abs(), beta=mean)
    return Observation(prediction, image, label), Bounds()


def trunk(structures: int) -> Case:
    """Masks of ellipsoids from 1 to 10 cm, with labels that lie a little aside, in a CT with a noise of 20 HU."""
    random, image, masks, labels = np.random.default_rng(0), np.full(BODY, -1000, np.float32), [], []
    image[(blob(BODY[:2])[0, 0] > -24).numpy()] = -60
    for _ in range(structures):
        sides = (np.exp(random.uniform(2.5, 3.8)) * random.uniform(0.6, 1.5, 3)).astype(int)
        corner = random.uniform((50, 50, 5), np.subtract(BODY, sides) - (50, 50, 5)).astype(int)
        shape = (blob(tuple(sides))[0, 0] > -32).numpy()
        masks.append(Mask.of(shape, corner))
        labels.append(label := Mask.of(shape, corner + random.integers(-2, 3, 3)))
        image[label.box][label.values] = random.choice([40, 80, 150, 500])
    image += 20 * random.standard_normal(BODY, np.float32)
    space = Space.of(BODY, np.diag([SPACING] * 3 + [1]))
    prediction = AsStoredInferer().of_stored(StoredOutputs(masks, space, range(structures)))
    thresholds = {f"{kind}_{index + 1}": 3.0 for kind in ("inner", "outer") for index in range(structures)}
    observation = Observation(prediction, torch.from_numpy(image)[None, None], Annotation(labels, BODY))
    return observation, MaskBounds(prediction, thresholds)


def structure_row(index: int, name: str, random: np.random.Generator) -> Row:
    expected, dice, volume = random.beta(20, 3), random.beta(14, 2), random.lognormal(10, 1)
    finding = f"{name} is in pieces, with 20% of it apart from the largest." if random.random() < 0.01 else ""
    doubt = f"The expected Dice of {expected:.3f} is below the threshold of {THRESHOLD:.3f}." * (expected < THRESHOLD)
    return {
        **{"structure": name, "_index": index, "_finding": finding, "status": "found", "promise": "its own"},
        **{"decision": "review" if finding or doubt else "accept", "reason": finding or doubt},
        **{"expected_dice": None if finding else expected, "usual_dice": 0.87, "dice_lower": expected - 0.1},
        **{"dice": dice, "failed": int(dice < 0.7), "true_volume": volume * random.lognormal(0, 0.1)},
        **{"volume": volume, "volume_lower": 0.8 * volume, "volume_upper": 1.2 * volume},
        **{"margin_in_mm": random.uniform(1, 9), "margin_out_mm": random.uniform(1, 9)},
    }


def cohort(patients: int, count: int) -> Run:
    """One scan stands for all patients. Each has decisions of its own, by which its pictures are drawn."""
    random, previews, rows, case = np.random.default_rng(0), Previews(), list[Row](), trunk(count)
    structures = Structures.numbered(count, [f"structure_{number}_left" for number in range(1, count + 1)])
    affine, start = np.diag([SPACING] * 3 + [1]), time.perf_counter()
    for number in range(patients):
        units = [structure_row(index, name, random) for index, name in enumerate(structures.names)]
        doubted = [unit["structure"] for unit in units if unit["decision"] == "review"]
        row: Row = dict.fromkeys(("case_id", "patient_id"), f"patient_{number:03}")
        row |= {"status": "ok", "guarantee": "valid", "volume_unit": "mm3", STRUCTURES: units}
        row |= {"decision": "review" if doubted else "accept", "reason": f"To review: {', '.join(doubted[:8])}."}
        rows.append(row | {"expected_quality": np.mean([unit["expected_dice"] or 0 for unit in units])})
        urgency = worst_expected(rows[-1])
        previews.add(row["case_id"], *case, affine, review=bool(doubted), expected_quality=urgency, units=units)
    drawing = (time.perf_counter() - start) / patients
    rule, figures = TriageRule(failure_threshold=0.7), by_structure(table_of(rows), table_of([]))
    triage = Triage(rule=rule, of_structures=True, accept_from=THRESHOLD, failed_share=0.04)
    findings = Findings(
        "evaluate", {"data": "simulated"}, "Dice", rows, triage=triage, structures=structures, by_structure=figures
    )
    return findings, previews, drawing


def copies(case: Case, count: int) -> Run:
    """One case's pictures stand for those of all cases, each with numbers of its own."""
    first, affine = Previews(), np.eye(4) if case[0].image.ndim == 5 else None
    units = [{"_index": 0, "decision": "review"}]
    draw = partial(first.add, "", *case, affine, review=True, expected_quality=0, units=units)
    drawing, preview = statistics.median(timeit.repeat(draw, number=1, repeat=5)), first.export("")
    random, previews, rows = np.random.default_rng(0), Previews(), list[Row]()
    for number in range(count):
        case_id, expected = f"LIDC-IDRI-{number // 8:04}_nodule-0_slice-{number % 8}", random.beta(5, 2)
        review = expected < 0.7
        previews.restore(case_id, preview, review=review, expected_quality=expected)
        numbers = ("uncertainty", "shift_p", "quality", "loss_outer", "volume", "volume_lower", "volume_upper")
        rows.append(
            {
                "case_id": case_id,
                "patient_id": case_id[:14],
                "site": f"Site {number % 3}",
                "status": "ok",
                "decision": "review" if review else "accept",
                "reason": f"The expected Dice of {expected:.2f} is compared with the uncertified threshold of 0.70.",
                "expected_quality": expected,
                **{name: random.random() for name in numbers},
            }
        )
    line = {"x": [0.0, 0.5, 1.0], "y": [0.0, 0.4, 1.0]}
    curves = dict.fromkeys(("reliability", "coverage", "bound_outer", "risk_coverage_best"), line)
    return Findings("evaluate", {"data": "simulated"}, "Dice", rows, curves=curves), previews, drawing


def seconds_to_open(path: Path) -> float:
    """Until the table is filled and the first case is drawn: the median of three fresh pages."""
    times = []
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
        for _ in range(3):
            page, start = browser.new_page(), time.perf_counter()
            page.goto(path.as_uri())
            page.wait_for_selector("#panels[aria-busy=false] canvas")
            times.append(time.perf_counter() - start)
            page.close()
    return statistics.median(times)


def in_planes(findings: Findings, previews: Previews) -> str:
    """How many of the structures to review can be seen in three planes."""
    held = [
        str(unit["_index"]) in (previews.export(row["case_id"]) or {}).get("planes", {})
        for row in findings.rows
        for unit in row.get(STRUCTURES, ())
        if unit["decision"] == "review"
    ]
    return f"{sum(held):,} of {len(held):,}" if held else ""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--patients", type=int, default=200)
    parser.add_argument("--structures", type=int, default=105)
    parser.add_argument("--cases", type=int, default=5000, help="0 leaves out the reports of cases with one map")
    parser.add_argument("--keep", type=Path, help="a folder for the reports")
    options, missed = parser.parse_args(), False
    torch.manual_seed(0)
    patients, structures, count = options.patients, options.structures, options.cases
    runs: dict[str, Callable[[], Run]] = {
        f"{patients:,} × {structures} structures, 256×256×300": lambda: cohort(patients, structures)
    }
    if count:
        runs |= {
            f"{count:,} × segmentation, 128×128": lambda: copies(segmentation(1, 128, 128), count),
            f"{count:,} × segmentation, RGB 6,700×4,400": lambda: copies(segmentation(3, 4400, 6700), count),
            f"{count:,} × segmentation, 512×512×200": lambda: copies(segmentation(1, 512, 512, 200), count),
            f"{count:,} × regression, 240×240×155": lambda: copies(regression(240, 240, 155), count),
        }
    print(
        "| Simulated cases | One drawn in | With pictures | To review, in three planes | Written in | Size | Opens in |"
    )
    print("|---" * 7 + "|")
    for number, (name, run) in enumerate(runs.items()):
        findings, previews, drawing = run()
        start = time.perf_counter()
        with tempfile.TemporaryDirectory() as temporary:
            (folder := (options.keep or Path(temporary)).resolve()).mkdir(parents=True, exist_ok=True)
            (path := folder / f"report_{number}.html").write_bytes(render_report(findings, previews))
            writing = time.perf_counter() - start
            size, opening = path.stat().st_size, seconds_to_open(path)
        print(
            f"| {name} | {drawing * 1000:.0f} ms | {previews.count} | {in_planes(findings, previews)} "
            f"| {writing:.1f} s | {size / 1e6:.1f} MB | {opening:.2f} s |",
            flush=True,
        )
        missed |= size > MAX_BYTES or opening > MAX_SECONDS
    return int(missed)


if __name__ == "__main__":
    raise SystemExit(main())
