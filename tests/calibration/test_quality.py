import numpy as np
import pytest

from uqmed.calibration.quality import QualityModel


def scores(rng, count):
    return {"useful": 100 * rng.normal(size=count), "noise": rng.normal(size=count), "constant": np.full(count, 0.1)}


@pytest.mark.parametrize(
    "relation", [lambda x: 0.5 + x / 1000, lambda x: np.exp(-((x / 100) ** 2))], ids=["line", "bump"]
)
def test_a_known_relation_is_learnt(relation):
    rng = np.random.default_rng(0)
    known, new = scores(rng, 150), scores(rng, 100)
    model, _ = QualityModel.fit(known, relation(known["useful"]), np.arange(150), (0, 1))
    assert np.abs(model.expect(new).numpy() - relation(new["useful"])).mean() < 0.2 * relation(new["useful"]).std()


def test_held_out_estimates_have_not_seen_the_patients_other_slices():
    rng, patients = np.random.default_rng(0), np.arange(150) // 5
    known, quality = {str(name): rng.normal(size=30)[patients] for name in range(8)}, rng.random(30)[patients]
    _, held_out = QualityModel.fit(known, quality, patients, (0, 1))
    assert np.square(held_out - quality).mean() > 0.7 * quality.var()


def test_three_patients_give_estimates_within_the_limits_for_any_scores():
    model, _ = QualityModel.fit({"score": np.arange(3.0)}, np.array([0, 0.5, 1]), np.arange(3), (0, 1))
    assert model.expect({"score": np.array([-1e9, 1, 1e9])}).numpy() == pytest.approx([0, 0.5, 1], abs=0.01)


def test_scores_of_shape_are_used_only_where_they_help():
    rng = np.random.default_rng(0)
    doubt, form, *noise = rng.normal(size=(10, 40))
    scores = {"doubt": doubt} | {f"shape_{number}": values for number, values in enumerate(noise)}

    def names(scores, quality):
        return QualityModel.fit(scores, quality + 0.1 * rng.normal(size=40), np.arange(40), (-9, 9))[0].names

    assert names(scores, doubt) == ["doubt"]
    assert "shape_form" in names(scores | {"shape_form": form}, doubt + form)


def test_further_scores_join_the_methods_own_variance_only_where_they_clearly_help():
    rng = np.random.default_rng(0)
    variance, size, *noise = rng.normal(size=(6, 35))
    scores = {"log_variance": variance, "size": size} | {str(number): values for number, values in enumerate(noise)}

    def names(quality):
        return QualityModel.fit(scores, quality + rng.normal(size=35), np.arange(35), (-99, 99))[0].names

    assert names(-variance + 0.5 * size) == ["log_variance"]
    assert names(-variance + 5 * size) == list(scores)
