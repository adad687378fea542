"""Time and peak memory of ``calibrate``, ``evaluate`` and ``infer`` for ten times the cases.

python scripts/benchmark_scaling.py WORK [--cases 30]
"""

import tempfile
from pathlib import Path

from benchmark_bundles import plain_bundle, wrapped, write_volumes
from benchmarking import cost_of, options, say_hardware

SIZE = (36, 52, 36)


def main() -> None:
    parser = options(__doc__)
    parser.add_argument("work", type=Path, help="a folder for the volumes and the bundles, which later runs use again")
    parser.add_argument("--cases", type=int, default=30)
    arguments = parser.parse_args()
    work, counts = arguments.work.absolute(), (arguments.cases, 10 * arguments.cases)
    say_hardware(arguments.device, f"{counts[0]} and {counts[1]} simulated volumes. Times include Python's start.")
    plain = plain_bundle(work / "unet", "segmentation", [16, 32, 64], windows=False)
    bundle, model = wrapped(plain, "segmentation", "last_layer")
    for stage in ("calibrate", "evaluate", "infer"):
        costs = []
        for count in counts:
            data = write_volumes(work / f"labelled_{count}", SIZE, count, "segmentation")
            settings = ["--ckpt_dir", model, "--dataset_dir", data, "--split", "all", "--device", arguments.device]
            with tempfile.TemporaryDirectory(dir=work) as output:
                costs.append(cost_of(["-m", "uqmed", "run", bundle, stage, *settings, "--output_dir", output]))
        few, many = costs
        print(f"{stage}: {many.cpu / few.cpu:.1f} times the CPU time, {many.peak / few.peak:.2f} times the memory")
        print(f"  {few}; then {many}", flush=True)


if __name__ == "__main__":
    main()
