import numpy as np
import pytest
from sklearn.linear_model import Ridge

from uqmed.calibration import ridge
from uqmed.calibration.ridge import PooledRidge


def fitted(signs, patients):
    rng = np.random.default_rng(0)
    table, structures = rng.normal(size=(120, 3)), np.arange(120) % 4
    targets = table @ [1, -0.5, 0] + structures + rng.normal(size=120)
    options = {"count": 4, "signs": np.array(signs), "is_strong": np.zeros(3, bool)}
    return *PooledRidge.fit(table, structures, patients, targets, **options), table, structures, targets


def test_it_is_a_ridge_regression_with_a_column_for_each_structure_and_estimates_no_patient_that_it_saw(monkeypatch):
    monkeypatch.setattr(ridge, "_RIDGES", (25.0,))
    patients = np.arange(120) // 24
    model, held_out, table, structures, targets = fitted([0, 0, 0], patients)
    wide = np.column_stack([table / 5, np.eye(4)[structures]])  # which gives the slopes a penalty of 25
    assert model.slopes == pytest.approx(Ridge(1.0).fit(wide, targets).coef_[:3] / 5, abs=1e-6)
    others = Ridge(1.0).fit(wide[patients > 0], targets[patients > 0])
    assert held_out[patients == 0] == pytest.approx(others.predict(wide[patients == 0]), abs=1e-6)


def test_a_slope_keeps_to_its_sign():
    model, *_ = fitted([1, 1, 0], np.arange(120) // 4)
    assert model.slopes[0] > 0.5 and model.slopes[1] == 0
