"""The commands and their arguments. Each command imports what it needs, so that ``--help`` is quick."""

import argparse
import logging
import sys
from collections.abc import Sequence
from pathlib import Path

from uqmed import __version__
from uqmed.bundle_folders import bundle_names
from uqmed.errors import InputError
from uqmed.terminal import print_anywhere

_SETTINGS_HELP = """\
Any setting at the top of the bundle's config is an option too. The usual ones:
  --dataset_dir DIR    the data
  --output_dir DIR     where everything is written
  --ckpt_dir DIR       a model folder to start from, or "shipped"
  --prediction_dir DIR stored outputs, named after the cases
  --structures A,B     those to judge; --lesions names those that are counted one by one
  --max_epochs N       bounds all training
  --alpha 0.1          the loss that the bounds allow
  --split all          gives calibrate or evaluate every row
  --device auto        or PyTorch's name for one: cpu, cuda, cuda:1, xpu
  --overwrite true     replaces trained weights in output_dir/models"""

_SERVICE_HELP = """\
It takes the settings of infer, and these:
  --dataset_dir DIR          the folder to watch
  --prediction_dir DIR       for stored predictions beside images: it is watched too
  --settle 2                 seconds for which a file has to be unchanged
  --series_complete_after N  seconds after which a DICOM series that states no count is taken as complete
  --audit_rate 0.1           the share of patients who are drawn for the audit
  --dicom_port N             makes it a DICOM node, with --dicom_title UQMED and --dicom_host 127.0.0.1
  --dicom_callers A,B        who may send, as in PACS@192.0.2.7; needed on any other address
  --dicom_destination X      where results are sent, as TITLE@HOST:PORT
  --dicom_cert FILE          with --dicom_key and --dicom_ca, for TLS
  --dicom_max_mb 1024        of one object; likewise --dicom_max_associations 4"""

_CHOICES = {
    "structures": "those to judge, as in liver,spleen",
    "lesions": "the structures that are counted one by one",
    "contrast": "of a BIDS folder, as in T1w",
}
_COMPARE_OPTIONS = {
    "methods": "names, or all; by default those that train no network",
    "seeds": "how many, or which, as in 0,1,2; by default 3",
    "corruptions": "names, all or none; by default all",
    "severities": "from 1 to 5; by default 1,3,5",
    "shift_seeds": "how many of the seeds run under corruptions too; by default 1",
    "max_cases": "bounds the val, calibration and test cases",
    "shift_cases": "bounds the test cases under corruptions",
    "split": "test, or val to choose a method without looking at test",
}


def main(arguments: Sequence[str] | None = None) -> int:
    print_anywhere()
    parser = _parser()
    options, settings = parser.parse_known_args(arguments)
    if settings and options.command not in ("run", "compare", "serve"):
        parser.error(f"unrecognized arguments: {' '.join(settings)}")
    try:
        return options.action(options, settings) or 0
    except InputError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="uqmed",
        description="Where a medical imaging network may be wrong, how wrong, and which cases need a person.",
    )
    parser.add_argument("--version", action="version", version=f"uqmed {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    bundle_help = f"a bundle's folder, or one of: {', '.join(bundle_names())}"

    def with_settings(name: str, words: str, epilog: str) -> argparse.ArgumentParser:
        """A command on a bundle. Options that it does not know are settings, so none may be abbreviated."""
        style = argparse.RawDescriptionHelpFormatter
        command = commands.add_parser(name, help=words, epilog=epilog, formatter_class=style, allow_abbrev=False)
        command.add_argument("bundle", help=bundle_help)
        return command

    demo = commands.add_parser("demo", help="the whole job on simulated scans, offline")
    demo.add_argument("--output_dir", type=Path, default=Path("uqmed_demo"), help="by default uqmed_demo")
    demo.set_defaults(action=_demo)

    check = commands.add_parser("check", help="what a data folder holds and what is wrong with it")
    check.add_argument("folder", type=Path, help="the data")
    for limit in ("max_voxels", "max_pixels", "max_table_bytes"):
        check.add_argument(f"--{limit}", type=int, default=argparse.SUPPRESS, help="as for run")
    check.add_argument("--prediction_dir", type=Path, help="stored outputs, named after the cases")
    for name, words in _CHOICES.items():
        check.add_argument(f"--{name}", type=lambda text: [word.strip() for word in text.split(",")], help=words)
    check.set_defaults(action=_check)

    run = with_settings("run", "the stages of a bundle", _SETTINGS_HELP)
    run.add_argument("stage", choices=("all", "train", "fit", "calibrate", "evaluate", "infer"))
    run.add_argument("--overlay", action="append", default=[], help="a config to lay over the bundle's, such as paper")
    run.set_defaults(action=_run)

    compare = with_settings("compare", "methods side by side, clean and shifted", _SETTINGS_HELP)
    compare.add_argument("--overlay", action="append", default=[], help="such as paper, for the paper's protocol")
    for name, words in _COMPARE_OPTIONS.items():
        compare.add_argument(f"--{name}", nargs="+", default=argparse.SUPPRESS, help=words, metavar="VALUE")
    compare.set_defaults(action=_compare)

    serve = with_settings("serve", "a row for each case that arrives in a folder, or by DICOM", _SERVICE_HELP)
    serve.add_argument("--overlay", action="append", default=[], help="a config to lay over the bundle's")
    serve.set_defaults(action=_serve)

    monitor = commands.add_parser("monitor", help="whether new patients drift, and whether the promises hold")
    monitor.add_argument("folder", type=Path, help="the output folder of serve, or of infer")
    monitor.add_argument("--corrections", type=Path, help="the true labels of audited cases, named by case_id")
    for name in ("tracking_uri", "experiment"):
        monitor.add_argument(f"--{name}", default=argparse.SUPPRESS, help="as for run")
    monitor.add_argument(
        "--share_private", nargs="?", choices=("true", "false"), const="true", help="a server gets the page too"
    )
    monitor.set_defaults(action=_monitor)

    cohort = commands.add_parser("cohort", help="mean volumes and differences between groups, with intervals")
    cohort.add_argument("folder", type=Path, help="the output folder of infer; cohort.csv is written there")
    cohort.add_argument("--labelled", type=Path, required=True, help="that of evaluate, on a random part of the cohort")
    cohort.add_argument("--by", help="the column that names the groups", metavar="COLUMN")
    cohort.add_argument("--table", type=Path, help="has that column, beside patient_id or case_id; else cases.csv")
    cohort.set_defaults(action=_cohort)

    new = commands.add_parser("new", help="an editable copy of a bundle")
    new.add_argument("bundle", help=bundle_help)
    new.add_argument("folder", type=Path, help="where the copy is made")
    new.set_defaults(action=_new)

    wrap = commands.add_parser("wrap", help="a new bundle that adds uncertainty to someone else's")
    wrap.add_argument("bundle", type=Path, help="a MONAI bundle's folder; its config is code, so trust it")
    wrap.add_argument("folder", type=Path, help="where the new bundle is made")
    wrap.add_argument("--task", choices=("segmentation", "regression", "classification"))
    wrap.add_argument("--activation", choices=("softmax", "sigmoid"))
    wrap.add_argument("--method", help="last_layer, vvl, error_cap or bayescap")
    wrap.add_argument("--regions", help="the label values of each class, such as [[1,4],[1,2,4],[4]]")
    wrap.add_argument("--config", type=Path, help="the inference config, if it is not configs/inference.*")
    wrap.add_argument("--weights", type=Path, help="the checkpoint, if the config does not name it")
    wrap.set_defaults(action=_wrap)

    export = commands.add_parser("export", help="a one-pass method with its calibration as ONNX")
    export.add_argument("bundle", help=bundle_help)
    export.add_argument("file", type=Path, help="the ONNX file to write")
    export.add_argument("--ckpt_dir", type=Path, help="a model folder; by default the bundle's own")
    export.add_argument("--size", type=int, nargs="+", help="of the preprocessed image; by default that of fitting")
    export.add_argument("--site", help="for a model that was calibrated per site")
    export.set_defaults(action=_export)
    return parser


def _demo(options: argparse.Namespace, settings: list[str]) -> None:
    from uqmed.cli.demo import demo

    demo(options.output_dir)


def _check(options: argparse.Namespace, settings: list[str]) -> int:
    from uqmed.cli.check import check
    from uqmed.io.scan import Limits

    limits = Limits(**{name: value for name, value in vars(options).items() if name.startswith("max_")})
    return check(options.folder, limits, **{name: getattr(options, name) for name in ("prediction_dir", *_CHOICES)})


def _run(options: argparse.Namespace, settings: list[str]) -> None:
    from uqmed.cli.run import parse_settings, run

    run(options.bundle, options.stage, options.overlay, **parse_settings(settings))


def _compare(options: argparse.Namespace, settings: list[str]) -> None:
    from uqmed.cli.compare import compare
    from uqmed.cli.run import parse_settings

    given = {name: " ".join(words) for name, words in vars(options).items() if name in _COMPARE_OPTIONS}
    compare(options.bundle, options.overlay, **parse_settings(settings), **given)


def _serve(options: argparse.Namespace, settings: list[str]) -> None:
    from uqmed.cli.run import parse_settings
    from uqmed.cli.serve import serve

    serve(options.bundle, options.overlay, **parse_settings(settings))


def _monitor(options: argparse.Namespace, settings: list[str]) -> None:
    from uqmed.cli.monitor import monitor

    tracking = {name: value for name, value in vars(options).items() if name in ("tracking_uri", "experiment")}
    monitor(options.folder, options.corrections, share_private=options.share_private == "true", **tracking)


def _cohort(options: argparse.Namespace, settings: list[str]) -> None:
    from uqmed.cli.cohort import cohort

    cohort(options.folder, options.labelled, options.by, options.table)


def _new(options: argparse.Namespace, settings: list[str]) -> None:
    from uqmed.cli.new import new

    new(options.bundle, options.folder)


def _wrap(options: argparse.Namespace, settings: list[str]) -> None:
    from uqmed.wrapping.wrap import Choices, wrap

    choices = Choices(**{name: getattr(options, name) for name in Choices.__dataclass_fields__})
    print("\n".join(wrap(options.bundle, options.folder, choices)))


def _export(options: argparse.Namespace, settings: list[str]) -> None:
    from uqmed.export import export_onnx
    from uqmed.pipeline import Pipeline

    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it lists the operators of packages that are absent
    logging.getLogger("onnx_ir").setLevel(logging.ERROR)  # it remarks on outputs that are constants
    model = Pipeline(options.ckpt_dir, bundle=options.bundle, device="cpu").model
    outputs = export_onnx(model, options.file, size=options.size, site=options.site)
    print(f"Wrote {options.file}. It takes preprocessed images and gives: {', '.join(outputs)}.")
    if "upper" not in outputs:
        print(
            "It has no bounds, as none was calibrated for the network's bare output, without windows, resampling or "
            "postprocessing. uqmed.Pipeline has them."
        )
    if "accept" in outputs:
        print("It accepts no case, as the check for shift needs the image before preprocessing. uqmed.Pipeline has it.")
