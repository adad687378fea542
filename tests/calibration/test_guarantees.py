import numpy as np
import pytest
from scipy import stats

from uqmed.calibration import Guarantee, TriageRule
from uqmed.calibration.guarantees import hoeffding_bentkus
from uqmed.errors import InputError


@pytest.mark.parametrize(
    ("settings", "needed"),
    [
        ({}, 9),
        ({"alpha": 0.05}, 19),
        ({"alpha": 0.3}, 3),
        ({"form": "high_probability"}, 22),
        ({"form": "patient_share"}, 9),
        ({"form": "patient_share", "share": 0.95}, 19),
    ],
)
def test_the_number_of_patients_needed_is_the_fewest_that_give_a_threshold(settings, needed):
    guarantee = Guarantee(**settings)
    assert guarantee.patients_needed == needed
    assert guarantee.first_safe(np.zeros((needed, 1))) == 0
    assert guarantee.first_safe(np.zeros((needed - 1, 1))) is None


@pytest.mark.parametrize("form", ["mean", "patient_share"])
@pytest.mark.parametrize(("patients", "rank"), [(9, 9), (19, 18), (25, 24), (99, 90)])
def test_losses_of_zero_or_one_give_the_split_conformal_quantile(form, patients, rank):
    losses = np.arange(1, patients + 1)[:, None] > np.arange(patients + 1)
    assert Guarantee(form=form).first_safe(losses) == rank


def test_the_left_out_loss_counts_those_beyond_the_others_threshold():
    losses = np.arange(1, 21)[:, None] > np.arange(21)
    assert Guarantee().left_out_loss(losses) == pytest.approx(2 / 20)
    assert Guarantee().left_out_loss(losses[:9]) is None


@pytest.mark.parametrize("count", [22, 60, 500])
@pytest.mark.parametrize("delta", [0.01, 0.1])
def test_the_p_value_keeps_its_level_on_binomial_losses(count, delta):
    failures = np.arange(count + 1)
    rejected = hoeffding_bentkus(failures / count, count, 0.1) <= delta
    assert stats.binom.pmf(failures[rejected], count, 0.1).sum() <= delta


def test_the_p_value_has_its_known_values_at_the_ends():
    np.testing.assert_allclose(hoeffding_bentkus(np.array([0, 0.1, 1]), 30, 0.1), [0.9**30, 1, 1])


@pytest.mark.parametrize("alpha", [0, 1, -0.1, 10, float("nan"), "small"])
def test_alpha_outside_zero_and_one_is_refused(alpha):
    with pytest.raises(InputError, match=f"alpha: .*got {alpha!r}"):
        Guarantee(alpha=alpha)


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [(Guarantee, "form", "median"), (Guarantee, "alhpa", 0.1), (TriageRule, "failure_rate", 1)],
)
def test_other_bad_settings_are_refused_by_name(kind, name, value):
    with pytest.raises(InputError, match=name):
        kind(**{name: value})


@pytest.mark.parametrize(
    ("form", "start"),
    [("mean", "On average"), ("high_probability", "With 95% confidence"), ("patient_share", "For 80%")],
)
def test_the_sentence_states_the_form_and_its_numbers(form, start):
    sentence = Guarantee(alpha=0.07, form=form, delta=0.05, share=0.8).sentence("is missed")
    assert sentence.startswith(start)
    assert sentence.endswith("at most 7% is missed.")
