"""The manual's pictures of the report and of the ideas, from real data. It needs Chromium and playwright.

python scripts/make_pictures.py DATA docs/pictures [--only report]
"""

import argparse
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from PIL import Image
from playwright.sync_api import sync_playwright

import uqmed
from uqmed.bundle_folders import BUNDLES
from uqmed.cli.run import run
from uqmed.data import find_cases
from uqmed.model.folder import ModelFolder

_LABELLED = 45


def report(data: Path, work: Path, pictures: Path) -> None:
    """The first run of the manual, on OpenKBP."""
    table = pd.read_csv(data / "openkbp/predicted.csv")[["case_id", "patient_id", "image", "label", "prediction"]]
    table.iloc[:, 2:] = table.iloc[:, 2:].map(lambda path: str(data / "openkbp" / path))
    for name, rows in (("head_neck", table[:_LABELLED]), ("new", table[_LABELLED:].drop(columns="label"))):
        (work / name).mkdir()
        rows.to_csv(work / name / "dataset.csv", index=False)
    shutil.copy(data / "openkbp/labels.json", work / "head_neck")
    run("stored_predictions", "all", dataset_dir=str(work / "head_neck"), output_dir=str(work / "run"))
    models = str(work / "run/models")
    run("stored_predictions", "infer", dataset_dir=str(work / "new"), output_dir=str(work / "results"), ckpt_dir=models)
    photograph(work / "results", pictures, {"worklist": ("#review", 470), "viewer": ("#viewer", 640)})
    photograph(work / "run", pictures, {"guarantees": ("#guarantees", 520)})


def hippocampus(data: Path, work: Path, pictures: Path) -> None:
    """The guide to a MONAI bundle, which has to be followed first, in the working directory."""
    photograph(Path("hippocampus/run").absolute(), pictures, {"hippocampus": ("#viewer", 632)})


def lesions(data: Path, work: Path, pictures: Path) -> None:
    run("stored_predictions", "all", dataset_dir=str(data / "aimi_lung"), output_dir=str(work), lesions="nodule")
    photograph(work, pictures, {"lesions": ("#viewer", 760)}, structure="nodule")


def photograph(folder: Path, pictures: Path, sections: Mapping[str, tuple[str, int]], structure: str = "") -> None:
    """The top of each section, up to so many pixels. The viewer shows the first case's worst structure, or this one."""
    with sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.set_viewport_size({"width": 1100, "height": 900})
        page.goto((folder / "report.html").as_uri())
        page.wait_for_selector("#panels:not([aria-busy=true])", state="attached")
        if structure:
            page.locator(f"#worklist td a[title^='{structure}:']").first.click()
            page.wait_for_timeout(1000)
            page.evaluate("scrollTo({top: 0, behavior: 'instant'})")
        for name, (selector, height) in sections.items():
            box = page.locator(selector).bounding_box()
            assert box is not None
            box["height"] = min(box["height"], height)
            page.screenshot(path=(path := pictures / f"{name}.png"), clip=box, full_page=True)
            _shrink(path)


def ideas(data: Path, work: Path, pictures: Path) -> None:
    """The shipped ISIC model on its test images, and on the one of them with the median Dice."""
    bundle = "isic_lesion_vvl"
    run(bundle, "evaluate", dataset_dir=str(data / "isic"), output_dir=str(work))
    cases = pd.read_csv(work / "cases.csv").sort_values("dice")
    listed = {case.case_id: case for case in find_cases(data / "isic", labelled=True).cases}
    case = listed[cases["case_id"].iloc[len(cases) // 2]]
    result = uqmed.Pipeline(bundle=bundle, device="cpu")(image := np.array(Image.open(str(case.images[0]))))
    truth = np.array(Image.open(str(case.labels[0])).convert("L")) > 127

    figure = Figure(figsize=(11, 2.9), layout="constrained")
    given, where, bounds, triage = figure.subplots(1, 4)
    for axes, title in ((given, "Your network's mask"), (where, "Where: uncertainty"), (bounds, "How wrong: bounds")):
        axes.imshow(np.squeeze(result.uncertainty), cmap="inferno") if axes is where else axes.imshow(image)
        axes.set(title=title, xticks=[], yticks=[])
    outlines = [(given, "prediction", result.prediction, "cyan"), (bounds, "inner", result.lower, "gold")]
    outlines += [
        (bounds, "outer", result.upper, "blue"),
        *((axes, "truth", truth, "white") for axes in (given, bounds)),
    ]
    for axes, name, mask, colour in outlines:
        axes.contour(np.squeeze(mask), [0.5], colors=colour, linewidths=1.1)
        axes.plot([], color=colour, label=name)
        axes.legend(loc="lower center", ncols=3, fontsize=7, facecolor="0.6", columnspacing=0.8)
    for decision, colour in (("accept", "tab:blue"), ("review", "tab:orange")):
        some = cases[cases["decision"] == decision]
        triage.scatter(some["expected_quality"], some["dice"], s=8, color=colour, label=decision)
    rule = ModelFolder.read(BUNDLES / bundle / "models").calibration.thresholds.triage  # type: ignore[union-attr]
    triage.axhline(rule.rule.failure_threshold, color="0.4", linestyle=":", label="failure level")  # type: ignore[union-attr, arg-type]
    triage.set(title="Who needs a person: triage", xlabel="expected Dice", ylabel="true Dice")
    triage.legend(fontsize=7)
    figure.supxlabel("ISIC 2017 (Codella et al., CC0). Right: each dot is one test image.", fontsize=8)
    figure.savefig(pictures / "ideas.png", dpi=100)
    _shrink(pictures / "ideas.png")


def _shrink(path: Path) -> None:
    Image.open(path).convert("RGB").quantize(256).save(path, optimize=True)


def main() -> None:
    makers = {maker.__name__: maker for maker in (report, hippocampus, lesions, ideas)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds openkbp, aimi_lung and isic")
    parser.add_argument("pictures", type=Path)
    parser.add_argument("--only", nargs="+", choices=makers, default=list(makers))
    options = parser.parse_args()
    options.pictures.mkdir(exist_ok=True)
    for name in options.only:
        with tempfile.TemporaryDirectory() as work:
            makers[name](options.data.absolute(), Path(work), options.pictures)


if __name__ == "__main__":
    main()
