import os
from pathlib import Path

import pytest
import yaml
from monai.bundle import create_workflow, verify_metadata, verify_net_in_out

from uqmed.bundle_folders import BUNDLES, bundle_names

WITH_NETWORKS = [name for name in bundle_names() if name != "stored_predictions"]
pytestmark = pytest.mark.filterwarnings("ignore:parsing config_file")


@pytest.mark.parametrize("bundle", bundle_names())
def test_metadata_follows_the_schema(bundle):
    schema = os.environ.get("UQMED_SCHEMA")
    if not schema:
        pytest.skip("UQMED_SCHEMA names no copy of MONAI's metadata schema")
    assert Path(schema).is_file()  # or MONAI would download it
    verify_metadata(str(BUNDLES / bundle / "configs/metadata.json"), filepath=schema)


@pytest.mark.parametrize("bundle", WITH_NETWORKS)
@pytest.mark.parametrize("config", ["train", "inference"])
def test_the_network_takes_and_gives_what_the_metadata_says(bundle, config):
    configs = BUNDLES / bundle / "configs"
    verify_net_in_out("network_def", str(configs / "metadata.json"), str(configs / f"{config}.yaml"), device="cpu", n=4)


@pytest.mark.parametrize("bundle", bundle_names())
@pytest.mark.parametrize(("config", "kind"), [("train", "train"), ("inference", "infer")])
def test_the_workflow_has_monais_properties(bundle, config, kind):
    workflow = create_workflow(config_file=str(BUNDLES / bundle / f"configs/{config}.yaml"), workflow_type=kind)
    assert workflow.check_properties() == []
    assert Path(workflow.bundle_root) == BUNDLES / bundle


@pytest.mark.parametrize("bundle", bundle_names())
def test_what_both_configs_declare_is_alike(bundle):
    train, infer = (
        yaml.safe_load((BUNDLES / bundle / f"configs/{name}.yaml").read_text()) for name in ("train", "inference")
    )
    shared = train.keys() & infer.keys() - {"stages"}
    shared -= {"filters"} if bundle == "isic_lesion_vvl" else set()  # its shipped network is for ImageNet weights
    assert {name: train[name] for name in shared} == {name: infer[name] for name in shared}


@pytest.mark.parametrize(("words", "stages"), [({"run_id": "calibrate"}, ["calibrate"]), ({"stages": "fit"}, ["fit"])])
def test_monais_command_chooses_a_stage(words, stages):
    workflow = create_workflow(config_file=str(BUNDLES / "isic_lesion_vvl/configs/train.yaml"), **words)
    assert workflow.parser["job"].stages == stages and workflow.parser[workflow.run_id] == workflow.parser["run"]
    assert workflow.initialize() and workflow.parser["job"].stages == stages


@pytest.mark.parametrize("bundle", bundle_names())
def test_a_bundle_has_its_documents_and_small_weights(bundle):
    folder = BUNDLES / bundle
    assert all((folder / name).stat().st_size for name in ("LICENSE", "docs/README.md", "docs/data_license.txt"))
    assert sum(path.stat().st_size for path in folder.glob("models/*")) < 4_000_000
