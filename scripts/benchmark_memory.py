"""The peak memory of ``infer`` on one large volume, from file to file with all maps and the report.

python scripts/benchmark_memory.py WORK [--methods vvl] [--size 512 512 300]
"""

import tempfile
from pathlib import Path

from benchmark_bundles import plain_bundle, wrapped, write_volumes
from benchmarking import cost_of, options, say_hardware

TASKS = {"vvl": "segmentation", "last_layer": "segmentation", "bayescap": "regression"}


def main() -> None:
    parser = options(__doc__)
    parser.add_argument("work", type=Path, help="a folder for the volume and the bundles, which later runs use again")
    parser.add_argument("--size", type=int, nargs=3, default=(512, 512, 300))
    parser.add_argument("--methods", nargs="+", choices=[*TASKS, "plain"], default=[*TASKS, "plain"])
    arguments = parser.parse_args()
    work, size = arguments.work.absolute(), "×".join(map(str, arguments.size))
    say_hardware(arguments.device, f"One simulated volume of {size}, and a tiny U-Net in sliding windows.")
    data = write_volumes(work / f"large_{size}", tuple(arguments.size), 1)
    for method in arguments.methods:
        task = TASKS.get(method, "segmentation")
        plain = plain_bundle(work / f"tiny_{task}", task, [4, 4], windows=True)
        if method == "plain":
            command = ["monai.bundle", "run", "--config_file", plain / "configs/inference.json", "--bundle_root", plain]
        else:
            bundle, model = wrapped(plain, task, method)
            command = ["uqmed", "run", bundle, "infer", "--ckpt_dir", model]
        with tempfile.TemporaryDirectory(dir=work) as output:
            cost = cost_of(
                ["-m", *command, "--dataset_dir", data, "--output_dir", output, "--device", arguments.device]
            )
        print(f"{'The plain bundle, which writes one mask' if method == 'plain' else method}: {cost}", flush=True)


if __name__ == "__main__":
    main()
