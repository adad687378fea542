"""Measure the report's size, the time that Chromium takes to open it, and the cost of collecting its pictures.

    python scripts/benchmark_report.py [--cases 5000]

The images are noisy, and so compress worse than real ones. The exit status is 1 beyond 20 MB or 3 s.
"""

import argparse
import shutil
import statistics
import tempfile
import time
import timeit
from pathlib import Path

import numpy as np
import torch
from playwright.sync_api import sync_playwright

from uqmed.inferers.predictions import CategoricalPrediction, ContinuousPrediction
from uqmed.metrics.observation import Observation
from uqmed.report import Previews, render_report
from uqmed.report.cases import Cell
from uqmed.report.pictures import Preview
from uqmed.summary import Findings
from uqmed.tasks import Segmentation
from uqmed.tasks.base import Bounds

MAX_BYTES, MAX_SECONDS = 20_000_000, 3.0

Case = tuple[Observation, Bounds]


def blob(size: tuple[int, ...]) -> torch.Tensor:
    """Positive in an ellipsoid in the middle of the grid."""
    axes = torch.meshgrid(*(torch.linspace(-1, 1, side).square() for side in size), indexing="ij")
    return (0.2 - sum(axes, torch.zeros(())))[None, None] * 40


def segmentation(channels: int, *size: int) -> Case:
    logits = blob(size)
    image = logits.sigmoid() + 0.1 * torch.randn(1, channels, *size)
    prediction = CategoricalPrediction(features=torch.zeros(1, 1), logits=logits, plain_logits=logits, exclusive=False)
    reduced = Segmentation().reduced(prediction, {}, {})
    # A run has computed these for the case's scores by the time that it is drawn.
    _ = reduced.masks, reduced.uncertainty
    return Observation(reduced, image, (logits > 1).byte()), Bounds((logits > 2).byte(), (logits > -2).byte())


def regression(*size: int) -> Case:
    image, mean, label = (blob(size).sigmoid() + 0.05 * torch.randn(1, 1, *size) for _ in range(3))
    prediction = ContinuousPrediction(features=torch.zeros(1, 1), mean=mean, std=0.1 * mean.abs(), beta=mean)
    return Observation(prediction, image, label), Bounds()


def draw(case: Case) -> tuple[Preview | None, float]:
    """A case's pictures, and the median time of five to draw them."""
    previews, affine = Previews(), np.eye(4) if case[0].image.ndim == 5 else None
    times = timeit.repeat(lambda: previews.add("", *case, affine, review=True, expected_quality=0), number=1, repeat=5)
    return previews.export(""), statistics.median(times)


def collect(preview: Preview | None, count: int) -> tuple[Findings, Previews]:
    """One case's pictures stand for those of all cases, each with numbers of its own."""
    random, previews, rows = np.random.default_rng(0), Previews(), list[dict[str, Cell]]()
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
    return Findings("evaluate", {"data": "simulated"}, "Dice", rows, curves=curves), previews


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


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", type=int, default=5000)
    count, missed = parser.parse_args().cases, False
    torch.manual_seed(0)
    print("| Cases | One drawn in | With pictures | Written in | Size | Opens in |\n" + "|---" * 6 + "|")
    for name, make in {
        "segmentation, 128×128": lambda: segmentation(1, 128, 128),
        "segmentation, RGB 6,700×4,400": lambda: segmentation(3, 4400, 6700),
        "segmentation, 512×512×200": lambda: segmentation(1, 512, 512, 200),
        "regression, 240×240×155": lambda: regression(240, 240, 155),
    }.items():
        preview, drawing = draw(make())
        findings, previews = collect(preview, count)
        start = time.perf_counter()
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder) / "report.html").write_bytes(render_report(findings, previews))
            writing = time.perf_counter() - start
            size, opening = path.stat().st_size, seconds_to_open(path)
        print(
            f"| {count:,} × {name} | {drawing * 1000:.0f} ms | {previews.count} | {writing:.1f} s "
            f"| {size / 1e6:.1f} MB | {opening:.2f} s |",
            flush=True,
        )
        missed |= size > MAX_BYTES or opening > MAX_SECONDS
    return int(missed)


if __name__ == "__main__":
    raise SystemExit(main())
