"""``infer`` from file to file against a plain MONAI bundle that writes the same five maps, and ``uqmed --help``.

python scripts/benchmark_files.py WORK [--size 96 96 64] [--rounds 3]
"""

import tempfile
from pathlib import Path

import numpy as np
from benchmark_bundles import plain_bundle, wrapped, write_volumes
from benchmarking import cost_of, options, say_hardware


def main() -> None:
    parser = options(__doc__)
    parser.add_argument("work", type=Path, help="a folder for the volumes and the bundles, which later runs use again")
    parser.add_argument("--size", type=int, nargs=3, default=(96, 96, 64))
    parser.add_argument("--cases", type=int, default=100)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    work, size = arguments.work.absolute(), "×".join(map(str, arguments.size))
    say_hardware(arguments.device, f"{arguments.cases} simulated volumes of {size}. Times include Python's start.")
    data = write_volumes(work / f"new_{arguments.cases}_{size}", tuple(arguments.size), arguments.cases)
    plain = plain_bundle(work / "unet", "segmentation", [16, 32, 64], windows=False)
    bundle, model = wrapped(plain, "segmentation", "last_layer")
    commands = {
        "uqmed": ["uqmed", "run", bundle, "infer", "--ckpt_dir", model],
        "MONAI": ["monai.bundle", "run", "--config_file", plain / "configs/all_maps.json", "--bundle_root", plain],
    }
    ratios = []
    for _ in range(arguments.rounds):
        costs = []
        for name, command in commands.items():
            with tempfile.TemporaryDirectory(dir=work) as output:
                places = ["--dataset_dir", data, "--output_dir", output]
                costs.append(cost_of(["-m", *command, *places, "--device", arguments.device]))
                sizes = [path.stat().st_size for path in Path(output).rglob("*.nii.gz")]
            print(f"  {name}: {costs[-1]}; {len(sizes)} maps of {sum(sizes) / 1e6:.0f} MB", flush=True)
        ratios.append([ours / theirs for ours, theirs in zip(*costs, strict=True)])
    wall, cpu, _ = np.median(ratios, axis=0)
    print(f"infer ÷ the plain bundle: {wall:.2f} in wall time, {cpu:.2f} in CPU time")
    print(f"uqmed --help: {np.median([cost_of(['-m', 'uqmed', '--help']).wall for _ in range(5)]):.2f} s")


if __name__ == "__main__":
    main()
