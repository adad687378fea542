"""Draw the README's picture: the first IXI test subject through the shipped model.

python scripts/make_example_figure.py DATA/ixi docs/example.png
"""

import argparse
from pathlib import Path

import nibabel
import numpy as np
import torch
from matplotlib.figure import Figure

import uqmed
from uqmed.data import find_cases
from uqmed.transforms import ScaleTissue


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("figure", type=Path)
    options = parser.parse_args()
    case = find_cases(options.data, labelled=True).select("test")[0]
    t1, t2 = (nibabel.Nifti1Image.from_filename(str(sources[0])) for sources in (case.images, case.labels))
    result = uqmed.Pipeline(bundle="mri_t1_t2_bayescap", device="cpu")(t1)
    source, truth, mean, std = (image.get_fdata() for image in (t1, t2, result.prediction, result.uncertainty))
    truth = ScaleTissue(0.25)(torch.from_numpy(truth[None]))[0].numpy()  # in the prediction's units
    panels = {"T1": source, "Synthetic T2": mean, "True T2": truth, "Error": np.abs(mean - truth), "Uncertainty": std}
    figure = Figure(figsize=(10, 2.6), layout="constrained")
    for axes, (title, values) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        colours, top = ("inferno", 0.15) if title in ("Error", "Uncertainty") else ("gray", 1)
        axes.imshow(values[::-1, ::-1, 0].T, cmap=colours, vmin=0, vmax=top)
        axes.set(title=title)
        axes.set_axis_off()
    figure.supxlabel("IXI, brain-development.org (CC BY-SA 3.0). Error and uncertainty share one scale.", fontsize=8)
    figure.savefig(options.figure, dpi=100)


if __name__ == "__main__":
    main()
