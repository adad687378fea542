import numpy as np
import pandas as pd
import pytest
import torch
from monai.bundle import ConfigParser
from scipy import stats

from uqmed import InputError
from uqmed.bundle_folders import BUNDLES
from uqmed.comparison.autoencoder import AutoencoderDetector
from uqmed.comparison.plan import CLEAN, Plan
from uqmed.comparison.table import medians
from uqmed.datasets.sample import samples_of


def config(bundle, name="train"):
    return ConfigParser.load_config_file(BUNDLES / bundle / "configs" / f"{name}.yaml")


@pytest.mark.parametrize(
    ("typed", "seeds"), [("3", [0, 1, 2]), (2, [0, 1]), ("0", [0]), ("4,7", [4, 7]), ("4 7", [4, 7]), ("[4]", [4])]
)
def test_seeds_are_a_count_or_a_list(typed, seeds):
    assert Plan.of({"seeds": typed}).seeds == seeds


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"corruptions": "fog"}, "Unknown corruption 'fog'.*gaussian_noise.*elastic"),
        ({"methods": "vvl,laplace"}, "Unknown method 'laplace'.*ensemble.*vvl_both_joint"),
        ({"severities": "6"}, "--severities should be less than or equal to 5"),
        ({"seeds": "-1"}, "--seeds should be greater"),
        ({"max_cases": "many"}, "--max_cases should be a valid integer"),
    ],
)
def test_a_wrong_option_is_named(options, message):
    with pytest.raises(InputError, match=message):
        Plan.of(options).variants(config("isic_lesion_vvl"))


@pytest.mark.parametrize("bundle", ["isic_lesion_vvl", "lidc_nodule_vvl", "medmnist_vvl"])
def test_the_papers_protocol_has_its_nine_variants_four_baselines_and_all_shifts(bundle):
    plan = Plan.of(config(bundle, "paper")["compare"])
    variants = plan.variants(config(bundle))
    assert len({(each["layers"], each["scheme"]) for each in variants.values() if each["method"] == "vvl"}) == 9
    assert {"plain", "ensemble", "mean_field", "sparse_vi"} < variants.keys()
    assert [len(plan.conditions(seed, 10)) for seed in plan.seeds] == [36] * 5


def test_by_default_no_network_is_retrained_and_one_seed_is_shifted():
    plan = Plan.of({})
    assert list(plan.variants(config("isic_lesion_vvl"))) == ["vvl", "last_layer", "plain"]
    assert not any("scratch" in name for name in plan.variants(config("mri_t1_t2_bayescap")))
    assert (len(plan.conditions(0, 10)), plan.conditions(1, 10)) == (22, [CLEAN])


def test_the_autoencoder_flags_a_plain_shift_and_few_ordinary_images():
    def samples(seed, slope=3):
        images = torch.randn(40, 1, 8, 8, generator=torch.Generator().manual_seed(seed)) + slope * torch.arange(8)
        return list(samples_of(images))

    detector = AutoencoderDetector(samples(0), samples(1))
    assert np.mean(detector.flags(samples(2))) < 0.2 and all(detector.flags(samples(3, -3)))


def test_the_interval_of_a_median_is_the_exact_bootstraps():
    values = stats.norm.ppf([(rank + 0.5) / 11 for rank in range(11)])
    rows = {"method": "a", "seed": range(11), "status": "ok", "corruption": "none", "nll": values}
    median = medians(pd.DataFrame(rows), "nll")["a"]
    # The median of 11 draws is at most the k-th value when six or more draws are.
    chances = stats.binom.sf(5, 11, np.arange(1, 12) / 11)
    assert median == pytest.approx((0, *values[np.searchsorted(chances, [0.025, 0.975])]), abs=1e-9)
