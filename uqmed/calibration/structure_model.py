"""Each structure's expected Dice and margins, from features that need no label."""

from collections.abc import Sequence
from itertools import compress
from typing import Self

import numpy as np
from pydantic import model_validator
from scipy.special import expit, logit

from uqmed.calibration.atlas import LIMIT, TRAITS, Atlas, Deviations
from uqmed.calibration.lesions import LesionModel
from uqmed.calibration.records import patient_means
from uqmed.calibration.ridge import PooledRidge
from uqmed.calibration.units import Units, Verdicts
from uqmed.stored import Array, Record, require_shapes
from uqmed.structures import Structures

OF_CASE = "expected_quality"  # as evidence: a model of one structure takes its case's estimate as it is

_FAIR = 0.5  # the Dice from which a prediction shows what its structure is like
_ATLAS_FOLDS = 8
_FULLNESS = {"volume": 1, "compactness": -1, "likeness": -1}  # a mask that is large, smooth and ends at an edge
_ODD = 2.0  # standard deviations, beyond which a trait counts towards the sum of all
_UNLISTED = "has no label or file in the prediction, so it may not have been looked for."


def dice_logit(dice: np.ndarray) -> np.ndarray:
    return logit(np.clip(dice, 0.01, 0.99))


class StructureModel(Record):
    atlas: Atlas
    is_metric: bool
    spatial_dims: int
    evidence: list[str]
    evidence_centre: Array  # (structure, evidence), after a first column of zeros
    evidence_spread: Array
    quality: PooledRidge
    error: PooledRidge  # the size of quality's error
    least_error: float
    margins: tuple[PooledRidge, PooledRidge]  # the logarithms of the inward and the outward one
    usual_dice: Array  # the estimate without any feature
    share: Array  # of the patients, those in whom each structure was predicted and annotated
    lesions: dict[int, LesionModel] = {}  # noqa: RUF012 (pydantic copies it)
    # Each unit of the fitting patients, as a model that did not see its patient estimates it.
    held_out: Array
    held_out_usual: Array
    true_dice: Array
    patients: list[int]

    @model_validator(mode="after")
    def _check(self) -> Self:
        count, units, width = len(self.atlas.neighbours), len(self.patients), len(self.evidence) + 1
        require_shapes(
            self, usual_dice=(count,), share=(count,), evidence_centre=(count, width), evidence_spread=(width,)
        )
        require_shapes(self, held_out=(units,), held_out_usual=(units,), true_dice=(units,))
        for ridge in (self.quality, self.error, *self.margins):
            require_shapes(ridge, slopes=(len(_signs(width - 1)),), intercepts=(count,))
        if min(self.least_error, self.evidence_spread.min()) <= 0:
            raise ValueError("scales must be positive")
        return self

    @classmethod
    def fit(cls, cases: Sequence[Units], patients: np.ndarray, structures: Structures) -> Self | None:
        """None where fewer than three patients have a structure that is both predicted and annotated."""
        truths = [case.truths for case in cases if case.truths]
        dice, distances = np.array([truth.dice for truth in truths]), np.array([truth.distances for truth in truths])
        is_unit = np.array([case.is_found for case in cases]) & ~np.isnan(dice)
        if len(set(patients[is_unit.any(1)])) < 3:
            return None
        names = [name for name in cases[0].evidence if all(name in case.evidence for case in cases)]
        evidence = np.array([_evidence(case, names) for case in cases])
        centre = np.nansum(evidence, axis=0) / (~np.isnan(evidence)).sum(0).clip(1)
        spread = np.sqrt(np.square((evidence - centre)[is_unit]).mean(0)).clip(1e-3)
        folds, table, is_plausible = patients % _ATLAS_FOLDS, [], np.empty_like(is_unit)
        atlases = {fold: _atlas(cases, patients, folds != fold) for fold in set(folds)}
        for row, (case, fold) in enumerate(zip(cases, folds, strict=True)):
            found = atlases[fold].deviations(case.shapes)
            table.append(_features(found, (evidence[row] - centre) / spread, case.is_found, structures))
            is_plausible[row] = np.equal(atlases[fold].objections(case.shapes, found, structures, False), "")
        rows, members = np.nonzero(is_unit)
        features, signs, count = np.array(table)[is_unit], _signs(len(names)), len(structures)
        is_strong = np.arange(len(signs)) >= len(_signs(0))

        def fitted(targets: np.ndarray, sense: int, values: np.ndarray = features) -> tuple[PooledRidge, np.ndarray]:
            known = ~np.isnan(targets) if not np.isnan(targets).all() else slice(None)
            units = values[known], members[known], patients[rows][known], np.nan_to_num(targets[known])
            return PooledRidge.fit(*units, count=count, signs=sense * signs, is_strong=is_strong)

        targets = dice_logit(dice[is_unit])
        (quality, held_out), (usual, held_out_usual) = fitted(targets, 1), fitted(targets, 1, 0 * features)
        held_out = evidence[is_unit][:, 1 + names.index(OF_CASE)] if OF_CASE in names else held_out
        errors = np.abs(targets - held_out)
        voxel = np.array([case.space.spacing[case.space.long_axes].min() for case in cases])[rows]
        inward, outward = (fitted(np.log(distances[is_unit][:, side] + voxel), -1)[0] for side in (2, 3))
        lesions = {index: LesionModel.fit([case.lesions[index] for case in cases]) for index in cases[0].lesions}
        return cls(
            atlas=_atlas(cases, patients, np.ones(len(cases), bool)),
            is_metric=cases[0].is_metric,
            spatial_dims=len(cases[0].space.long_axes),
            evidence=names,
            evidence_centre=centre,
            evidence_spread=spread,
            quality=quality,
            error=fitted(errors, -1)[0],
            least_error=max(errors.mean() / 2, 1e-3),
            margins=(inward, outward),
            usual_dice=expit(usual.intercepts),
            share=(patient_means(is_unit, patients) > 0).mean(0),
            lesions=lesions,
            held_out=expit(held_out) * is_plausible[is_unit],
            held_out_usual=expit(held_out_usual),
            true_dice=dice[is_unit],
            patients=patients[rows].tolist(),
        )

    def mismatch(self, units: Units) -> str:
        """Why this case cannot be judged."""
        if self.is_metric and not units.is_metric:
            return "The model was calibrated on scans with a voxel size and an orientation, and this one has none."
        if lacking := [name for name in self.evidence if name not in units.evidence]:
            source = "the outputs of several folds" if lacking[0].startswith("fold") else repr(lacking[0])
            return f"The model was calibrated with {source}, which this case lacks."
        return ""

    def judge(self, units: Units, structures: Structures) -> Verdicts:
        found, evidence = self.atlas.deviations(units.shapes), _evidence(units, self.evidence)
        table = _features(found, (evidence - self.evidence_centre) / self.evidence_spread, units.is_found, structures)
        objections = self.atlas.objections(units.shapes, found, structures, self.is_metric)
        is_missing = ~units.is_found & self.atlas.is_expected(units.shapes, units.space)
        is_missing &= [not member.is_lesion for member in structures.members]
        for index in np.flatnonzero(is_missing).tolist():
            usual = f"{self.atlas.presence[index]:.0%} of such scans have it"
            objections[index] = f"{structures.spoken(index)} is missing, although {usual}."
        for index in units.unlisted:
            is_missing[index], objections[index] = True, f"{structures.spoken(index)} {_UNLISTED}"
        kept = np.where(units.is_found & np.equal(objections, ""), 1, np.nan)
        expected = units.evidence[OF_CASE] if OF_CASE in self.evidence else self.quality(table)
        return Verdicts(
            objections=objections,
            is_missing=is_missing,
            logit=expected.clip(*dice_logit(np.array([0, 1]))) * kept,
            logit_scale=self.error(table).clip(self.least_error) * kept,
            margin_scales=np.column_stack([np.exp(ridge(table).clip(-10, 10)) * kept for ridge in self.margins]),
            lesion_logits={
                index: model(units.lesions[index]) for index, model in self.lesions.items() if index in units.lesions
            },
        )


def _atlas(cases: Sequence[Units], patients: np.ndarray, is_used: np.ndarray) -> Atlas:
    shapes, either = [], []
    for case in compress(cases, is_used):
        assert case.truths is not None
        truths = case.truths
        shapes += [truths.shapes, np.where((truths.dice < _FAIR)[:, None], np.nan, case.shapes)]
        either.append((np.where(np.isnan(truths.shapes[:, :1]), case.shapes, truths.shapes), case.space))
    return Atlas.fit(np.array(shapes), patients[is_used].repeat(2), either)


def _evidence(units: Units, names: Sequence[str]) -> np.ndarray:
    """Each is high for a good mask."""
    table = np.column_stack([np.zeros(len(units.shapes)), *(units.evidence[name] for name in names)])
    return np.where(units.is_found[:, None], np.nan_to_num(table), np.nan)


def _features(found: Deviations, evidence: np.ndarray, is_found: np.ndarray, structures: Structures) -> np.ndarray:
    """(structure, feature), in the order of ``_signs``."""
    traits, count = found.traits.clip(-LIMIT, LIMIT), found.has_neighbour.sum(1).clip(1)
    pairs = np.abs(found.pairs).clip(max=LIMIT)
    placing = np.column_stack([pairs[..., :4].max(2).sum(1) / count, pairs[..., 4].sum(1) / count])
    sizes = np.column_stack([np.abs(traits), placing])
    oddness, evidence = np.sqrt(np.square(sizes).mean(1)), np.nan_to_num(evidence[:, 1:]).clip(-2 * LIMIT, LIMIT)

    def of_others(values: np.ndarray) -> np.ndarray:
        known = values * is_found[:, None]
        return (known.sum(0) - known) / max(is_found.sum() - 1, 1)

    summed = np.column_stack([4 * oddness, (sizes - _ODD).clip(0).sum(1), 4 * of_others(oddness[:, None])])
    fullness = traits @ [_FULLNESS.get(name, 0) for name in TRAITS]
    return np.column_stack([traits, sizes, summed, fullness, evidence, (evidence + 1).clip(max=0), of_others(evidence)])


def _signs(evidence: int) -> np.ndarray:
    """Nothing gets better for being unusual, or for being doubted."""
    return np.repeat([0, -1, 1], [len(TRAITS), len(TRAITS) + 5, 1 + 3 * evidence])
