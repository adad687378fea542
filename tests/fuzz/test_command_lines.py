"""Any command line is refused in a few words, or gets as far as the work, which is left out here."""

import pytest
import yaml

from tests.fuzz.mutations import WORDS, fuzz
from uqmed.bundle_folders import BUNDLES
from uqmed.calibration import Guarantee
from uqmed.cli import main
from uqmed.cli.run import parse_settings
from uqmed.comparison.compare import Comparison
from uqmed.comparison.plan import Plan
from uqmed.errors import InputError
from uqmed.workflow.failures import stopped_with_a_message
from uqmed.workflow.settings import CALIBRATION_FIELDS, FIELDS, RunSettings, chosen_device, converted, is_plain

TEXTS = (
    *WORDS,
    "*a",
    "!!set {a}",
    "&a [*a]",
    "{1: 2}",
    "[[a]]",
    "=",
    "0x_",
    "cuda:01",
    "cuda:²",
    "@nothing",
    "%nothing",
)
CONFIGS = {path.parts[-3]: yaml.safe_load(path.read_text()) for path in sorted(BUNDLES.glob("*/configs/train.yaml"))}


def options(rng, names):
    words = []
    for name in rng.choices([*names], k=rng.choice((1, 1, 2))):
        text = rng.choice(TEXTS)
        words += rng.choices(
            ([f"--{name}", text], [f"--{name}={text}"], [f"--{name}"], [f"--{text}", "1"]), (6, 3, 1, 1)
        )[0]
    return words


def settings_of(config):
    """A bundle's own stand above ``initialize``."""
    return [*[*config][: [*config].index("initialize")], *RunSettings.model_fields, *CALIBRATION_FIELDS]


def test_settings():
    def attempt(rng):
        config = rng.choice([*CONFIGS.values()])
        given = parse_settings(options(rng, settings_of(config)))
        values = {name: converted(name, value, config.get(name)) for name, value in given.items()}
        values = {name: value for name, value in values.items() if is_plain(value)}
        chosen_device(values.get("device", "cpu"))
        assert Guarantee(**{name: values[name] for name in values.keys() & {"alpha", "delta", "share"}}).patients_needed
        assert values.get("seed", 0) < 2**32, "NumPy takes no larger seed"
        typed = (value for name, value in values.items() if name in FIELDS and isinstance(value, float))
        assert all(abs(value) < float("inf") for value in typed), "not finite"

    fuzz(150, attempt)


def test_plans():
    def attempt(rng):
        plan = Plan.of({rng.choice([*Plan.model_fields]): rng.choice(TEXTS) for _ in range(rng.choice((1, 2)))})
        assert plan.variants(CONFIGS["isic_lesion_vvl"]) and plan.conditions(plan.seeds[0], 10)
        assert len(set(plan.seeds)) == len(plan.seeds) and max(plan.seeds) < 2**32, "seeds"

    fuzz(200, attempt)


@pytest.mark.parametrize("command", ["run", "compare", "check"])
def test_commands(tmp_path, monkeypatch, command):
    def prepare(job):
        job.take_stored_settings()
        job.limits, job.selection  # noqa: B018

    def prepare_comparison(comparison):
        comparison.plan.variants(comparison.base.config)
        prepare(comparison.base)
        raise InputError("Far enough.")

    def prepare_job(job):
        with stopped_with_a_message():
            prepare(job)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("uqmed.workflow.run", prepare_job)
    monkeypatch.setattr(Comparison, "run", prepare_comparison)

    def attempt(rng):
        bundle, stage = rng.choice([*CONFIGS]), rng.choice(("all", "fit", "evaluate", "infer"))
        names = [*settings_of(CONFIGS[bundle]), *["overlay", "dataset_dir", "output_dir", "ckpt_dir"] * 3]
        bundle = rng.choice(TEXTS) if rng.random() < 0.1 else bundle
        words = {
            "run": [bundle, stage, "--dataset_dir", ".", *options(rng, names)],
            "compare": [bundle, "--dataset_dir", ".", *options(rng, [*names, *[*Plan.model_fields] * 5])],
            "check": [rng.choice(TEXTS), *(options(rng, ["max_voxels"]) if rng.random() < 0.3 else ())],
        }[command]
        try:
            main([command, *words])
        except SystemExit as stop:
            assert stop.code == 2 or str(stop.code).startswith("Error: "), stop.code
        except Exception as error:
            error.add_note(str([word[:30] for word in words]))
            raise

    fuzz(60 if command == "check" else 10, attempt)


def test_yaml_changes_no_name_and_no_number():
    settings = parse_settings(["--seed", "010", "--class_names", "[007, 1.10, no]"])
    assert settings == {"seed": 10, "class_names": ["007", "1.10", "no"]}
