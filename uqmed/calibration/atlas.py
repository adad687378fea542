"""What each structure is usually like, and whether a mask could be that structure at all.

Forty good cases teach a regression nothing about gross failures, so this check stands beside it.
"""

import warnings
from dataclasses import dataclass
from typing import Self

import numpy as np
from pydantic import model_validator

from uqmed.calibration.records import patient_means
from uqmed.stored import Array, Record, require_shapes
from uqmed.structures import Structures
from uqmed.structures.shapes import CUT, FORM, LOOKS, PLACE, SKEW, SPREAD, Space, columns

TRAITS = (*FORM, *LOOKS)
LIMIT = 5.0  # standard deviations
_LIMIT_OF_THREE = 3.0  # for three findings at once
_LIMIT_OF_ALIGNMENT = 3.5  # for the mean of a case's structures, which must also have lost a third of it

# Under each trait's deviation, as a dozen patients can agree by chance.
_FLOORS = {
    **{"volume": 0.08, "compactness": 0.03, "pieces": 0.03, "exposure": 0.04, "steps": 0.07},
    **{"intensity": 0.08, "texture": 0.15, "contrast": 0.08, "likeness": 0.06},
    **dict.fromkeys(SPREAD, 0.05),
    **dict.fromkeys(SKEW, 0.08),
}
_ALIGNMENT_FLOOR = 0.05
_LEAST_OFFSET, _LEAST_SHARE_OF_DISTANCE = 1.5, 0.015
_NEIGHBOURS = 6
_FEWEST_PATIENTS = 5
_USUAL = 0.8  # the share of patients from which a structure is expected
_USUAL_ALONE = 0.95  # below it, the estimate of a model with one structure has seen enough empty cases to judge them
_FOREIGN = "may belong to another image, as the outlines miss this one's edges"
_DIRECTIONS = (("to the left", "to the right"), ("back", "forward"), ("down", "up"))
_SIDES = (("to the left of", "to the right of"), ("behind", "in front of"), ("below", "above"))
_EXTENTS = ("from left to right", "from front to back", "from top to bottom")


@dataclass(frozen=True)
class Deviations:
    """Of one case, in standard deviations, with 0 for what cannot be told."""

    traits: np.ndarray  # (structure, trait)
    pairs: np.ndarray  # (structure, neighbour, 5): the offset along x, y and z, the distance, the ratio of volumes
    has_neighbour: np.ndarray  # (structure, neighbour)

    @property
    def displacement(self) -> np.ndarray:
        """(structure, neighbour)"""
        return np.abs(self.pairs[..., :4]).max(2)


class Atlas(Record):
    patients: Array  # that had each structure
    presence: Array  # the share of cases with it, among those in which it should have been in view
    is_usually_cut: list[bool]  # or so often that the whole ones are too few to learn from
    centre: Array  # (structure, trait)
    spread: Array
    neighbours: list[list[int]]  # those against which it lies most alike; itself stands in for lacking ones
    pair_centre: Array  # as ``Deviations.pairs``
    pair_spread: Array
    alignment: Array | None = None  # (2, structure): its centre and spread, where there were images

    @model_validator(mode="after")
    def _check(self) -> Self:
        count, width = np.shape(self.neighbours)
        traits, pairs = (count, len(TRAITS)), (count, width, 5)
        require_shapes(self, patients=(count,), presence=(count,), is_usually_cut=(count,), centre=traits)
        require_shapes(self, spread=traits, pair_centre=pairs, pair_spread=pairs)
        if self.alignment is not None:
            require_shapes(self, alignment=(2, count))
        are_structures = np.isin(self.neighbours, range(count)).all()
        if min(self.spread.min(), self.pair_spread.min()) <= 0 or not are_structures:
            raise ValueError("spreads must be positive, and neighbours be structures")
        return self

    @classmethod
    def fit(cls, shapes: np.ndarray, patients: np.ndarray, cases: list[tuple[np.ndarray, Space]]) -> Self:
        """``shapes`` is (sample, structure, column), of references and fair predictions, with each sample's patient.

        ``cases`` holds each case's shapes from either, for how often a structure is there.
        """
        has, is_cut = _is_found(shapes), (columns(shapes, *CUT) == 1).any(2)
        whole = _by_patient(has & ~is_cut, patients).sum(0)
        is_usually_cut = is_cut.sum(0) > has.sum(0) * np.where(whole < 2 * _FEWEST_PATIENTS, 0.2, 0.5)
        shapes = np.where((is_cut & ~is_usually_cut)[..., None], np.nan, shapes)
        centre, spread = _robust(columns(shapes, *TRAITS), np.array([_FLOORS[name] for name in TRAITS]))
        count = shapes.shape[1]
        pairs = _pairs(shapes, np.tile(np.arange(count), (count, 1)))
        floors = np.full((count, count, 5), _FLOORS["volume"])
        floors[..., :4] = _LEAST_OFFSET + _LEAST_SHARE_OF_DISTANCE * _robust(pairs[..., 3:4], 1.0)[0]
        pair_centre, pair_spread = _robust(pairs, floors)
        by_patient = _by_patient(_is_found(shapes), patients)
        is_known = (by_patient.T @ by_patient >= _FEWEST_PATIENTS) & ~np.eye(count, dtype=bool)
        looseness = np.where(is_known, np.log(pair_spread[..., :4]).sum(2), np.inf)
        own, nearest = np.arange(count)[:, None], np.argsort(looseness, axis=1, kind="stable")[:, :_NEIGHBOURS]
        neighbours = np.where(is_known[own, nearest], nearest, own)
        alignments = columns(shapes, "alignment")[..., 0]
        atlas = cls(
            patients=by_patient.sum(0),
            presence=np.ones(count),
            is_usually_cut=is_usually_cut.tolist(),
            centre=centre,
            spread=spread,
            neighbours=neighbours.tolist(),
            pair_centre=pair_centre[own, neighbours],
            pair_spread=pair_spread[own, neighbours],
            alignment=None if np.isnan(alignments).all() else np.array(_robust(alignments, _ALIGNMENT_FLOOR)),
        )
        present = np.array([_is_found(case) for case, _ in cases])
        in_view = present | np.array([atlas._in_view(*case) for case in cases])
        return atlas.model_copy(update={"presence": (present.sum(0) / in_view.sum(0).clip(1)).round(4)})

    @property
    def _extents(self) -> np.ndarray:
        """Each structure's usual spread along the patient's three axes."""
        return np.exp(self.centre[:, [TRAITS.index(name) for name in SPREAD]])

    def deviations(self, shapes: np.ndarray) -> Deviations:
        """A structure that the scan's edge cuts, where it usually does not, is partial and not implausible."""
        neighbours, own = np.array(self.neighbours), np.arange(len(shapes))[:, None]
        is_partial = (columns(shapes, *CUT) == 1).any(1) & ~np.array(self.is_usually_cut)
        traits = (columns(shapes, *TRAITS) - self.centre) / self.spread
        for place, name in enumerate(TRAITS):
            if name not in (*LOOKS, "exposure"):
                traits[is_partial, place] = traits[is_partial, place].clip(0) * (name in ("volume", *SPREAD))
        traits[self.patients < _FEWEST_PATIENTS] = 0
        pairs = _pairs(shapes, neighbours)
        has_neighbour = ~np.isnan(pairs[..., 0]) & (neighbours != own)
        if has_neighbour.any(1).sum() > 4:  # then the patient's size can be told from a displacement
            sizes = pairs[..., 3] / self.pair_centre[..., 3].clip(1)
            pairs[..., :4] /= np.median(sizes[has_neighbour]).clip(0.8, 1.25)
        # What is left of a partial structure may have its centre anywhere within the whole.
        slack = is_partial * self._extents.max(1)
        spread = self.pair_spread + (slack[:, None] + slack[neighbours])[..., None] / 2
        pairs = np.where(has_neighbour[..., None], (pairs - self.pair_centre) / spread, 0)
        return Deviations(np.nan_to_num(traits), pairs, has_neighbour)

    def is_expected(self, shapes: np.ndarray, space: Space) -> np.ndarray:
        """Whether most patients have each structure, and its place lies in this scan."""
        is_usual = self.presence >= (_USUAL if len(shapes) > 1 else _USUAL_ALONE)
        return is_usual & (self.patients >= 3) & self._in_view(shapes, space)

    def _in_view(self, shapes: np.ndarray, space: Space) -> np.ndarray:
        """Whether a good part of each should be. Where its place cannot be told, it may be."""
        each = zip(self.usual_places(shapes), self._extents, strict=True)
        return np.array([np.isnan(place[0]) or space.holds(place, reach) for place, reach in each])

    def usual_places(self, shapes: np.ndarray) -> np.ndarray:
        """Going by the nearest neighbours that were found."""
        places = columns(shapes, *PLACE)[self.neighbours] + self.pair_centre[..., :3]
        guesses = (own[~np.isnan(own[:, 0])][:3] for own in places)
        return np.array([np.median(own, axis=0) if len(own) else np.full(3, np.nan) for own in guesses])

    def objections(self, shapes: np.ndarray, found: Deviations, structures: Structures, is_metric: bool) -> list[str]:
        """For each structure, what is impossible about it. A lesion has no usual place or size."""
        is_lesion = np.array([member.is_lesion for member in structures.members])
        is_odd = (found.displacement > LIMIT) & ~is_lesion[self.neighbours]
        # Of two that lie wrongly to one another, the one that is at odds with more of its neighbours has moved.
        oddness = is_odd.sum(1) / found.has_neighbour.sum(1).clip(1)
        is_blamed = is_odd & (oddness[:, None] >= oddness[self.neighbours])
        is_foreign = _is_found(shapes) & self._misses_the_edges(columns(shapes, "alignment")[:, 0], ~is_lesion)
        texts = []
        for index in range(len(structures)):
            words = _trait_words(shapes[index], self.centre[index], found.traits[index], is_metric)
            if is_blamed[index].any():
                place = int(np.where(is_blamed[index], found.displacement[index], 0).argmax())
                words.insert(0, self._place_words(shapes, index, place, structures, is_metric))
            words = [_FOREIGN] * int(is_foreign[index]) + ([] if is_lesion[index] else words)
            texts.append(f"{structures.spoken(index)} {', and '.join(words[:2])}." if words else "")
        return texts

    def _misses_the_edges(self, alignments: np.ndarray, is_used: np.ndarray) -> bool:
        """Another scan's masks have a sound form, so only the image can tell them."""
        if self.alignment is None:
            return False
        is_known = is_used & ~np.isnan(alignments) & (self.patients >= _FEWEST_PATIENTS)
        if not (count := is_known.sum()):
            return False
        usual, spread = self.alignment[:, is_known].mean(1)
        spread *= np.sqrt((1 + 1 / count) / 2)  # half of the variance is the scan's, and so common to all
        return bool(alignments[is_known].mean() < usual - max(_LIMIT_OF_ALIGNMENT * spread, usual / 3))

    def _place_words(self, shapes: np.ndarray, index: int, place: int, structures: Structures, is_metric: bool) -> str:
        other, usual = self.neighbours[index][place], self.pair_centre[index, place, :3]
        offset = np.subtract(*columns(shapes[[index, other]], *PLACE))
        name = "structure " * (not structures.is_named) + structures[other].name
        axis = int(np.abs(offset - usual).argmax())
        if not is_metric:
            return f"lies elsewhere than usual against {name}"
        if offset[axis] * usual[axis] < 0 and abs(usual[axis]) > 3 * self.pair_spread[index, place, axis]:
            side, other_side = _SIDES[axis][:: 1 if usual[axis] > 0 else -1]
            return f"lies {side} {name}, and usually {other_side} it"
        moved = offset[axis] - usual[axis]
        return f"lies {abs(moved):.0f} mm further {_DIRECTIONS[axis][int(moved > 0)]} than usual, seen from {name}"


def _trait_words(shape: np.ndarray, centre: np.ndarray, deviations: np.ndarray, is_metric: bool) -> list[str]:
    values, z = dict(zip(TRAITS, columns(shape, *TRAITS), strict=True)), dict(zip(TRAITS, deviations, strict=True))
    times = {name: f"{np.exp(values[name] - usual):.2g} times" for name, usual in zip(TRAITS, centre, strict=True)}
    axis = int(np.abs([z[name] for name in SPREAD]).argmax())
    findings = [
        (z["pieces"], f"is in pieces, with {values['pieces']:.0%} of it apart from the largest"),
        (abs(z["volume"]), f"is {times['volume']} its usual volume"),
        (z["steps"], "ends abruptly at one plane"),
        (abs(z[SPREAD[axis]]), f"has {times[SPREAD[axis]]} its usual extent{f' {_EXTENTS[axis]}' * is_metric}"),
        (abs(z["intensity"]), f"covers {'brighter' if z['intensity'] > 0 else 'darker'} tissue than usual"),
        (abs(z["contrast"]), "has an unusual contrast across its outline"),
        (abs(z["exposure"]), f"touches other structures far {'less' if z['exposure'] > 0 else 'more'} than usual"),
        (max(abs(z[name]) for name in ("compactness", *SKEW)), "has an unusual form"),
        (z["likeness"], "ends where the image shows no edge"),
        (abs(z["texture"]), f"covers {'more' if z['texture'] > 0 else 'less'} mixed tissue than usual"),
    ]
    together = [words for deviation, words in findings if deviation > _LIMIT_OF_THREE]
    return [words for deviation, words in findings if deviation > LIMIT] or together * (len(together) >= 3)


def _is_found(shapes: np.ndarray) -> np.ndarray:
    return ~np.isnan(shapes[..., 0])


def _by_patient(flags: np.ndarray, patients: np.ndarray) -> np.ndarray:
    """(patient, structure): 1 where any of the patient's samples has the flag."""
    return (patient_means(flags, patients) > 0).astype(int)


def _pairs(shapes: np.ndarray, others: np.ndarray) -> np.ndarray:
    known = columns(shapes, *PLACE, "volume")
    differences = known[..., None, :] - known[..., others, :]
    return np.insert(differences, 3, np.linalg.norm(differences[..., :3], axis=-1), axis=-1)


def _robust(values: np.ndarray, floors: np.ndarray | float) -> tuple[np.ndarray, np.ndarray]:
    """The median along the first axis, and a deviation in which no outlier counts for more than three."""
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # of what no sample has
        centre = np.nanmedian(values, axis=0)
        distances = np.abs(values - centre)
        reach = 3 * np.maximum(1.4826 * np.nanmedian(distances, axis=0), floors)
        spread = np.sqrt(np.nanmean(np.minimum(distances, reach) ** 2, axis=0))
    # What three samples show, and so two patients, is no outlier: two lungs may touch or not.
    spread = np.maximum(spread, np.sort(np.nan_to_num(distances), axis=0)[-min(3, len(values))] / 3)
    return np.nan_to_num(centre), np.nan_to_num(np.hypot(spread, floors), nan=1e6)
