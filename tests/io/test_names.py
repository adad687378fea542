"""Structures are found by name in every format, and stay whole where they overlap."""

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from pydicom import dcmread
from pydicom.sr.codedict import codes

from tests.io import makers
from tests.io.makers import box, make_affine, make_volume, write_itk, write_nifti, write_rtstruct, write_seg
from uqmed.errors import InputError
from uqmed.io import Scan, open_labels, read_image, read_masks, write_map
from uqmed.structures import Structures
from uqmed.structures.masks import whole
from uqmed.structures.names import is_near_miss, name_key

SHAPE, AFFINE = (8, 7, 4), make_affine()
GRID = Scan.blank(SHAPE, AFFINE)
ORGANS = Structures.parse({"1": "liver", "2": "Parotid_L"})
SQUARE = [box((0.5, 0.5), (2.5, 2.5), 1)]


@pytest.fixture(scope="module")
def scan(tmp_path_factory):
    makers.write_dicom_series(folder := tmp_path_factory.mktemp("scan"), make_volume(SHAPE), AFFINE)
    return read_image(folder)


def counts(path, wanted=ORGANS, naming=None, like=GRID):
    return [mask and mask.count for mask in read_masks(open_labels(path), like, wanted, naming).masks]


def filled(spans):
    mask = np.zeros(SHAPE, np.uint8)
    mask[tuple(slice(low, high + 1) for low, high in spans)] = 1
    return mask


def outlined(spans):
    (low_i, high_i), (low_j, high_j), (low_k, high_k) = spans
    return [box((low_i - 0.4, low_j - 0.4), (high_i + 0.4, high_j + 0.4), k) for k in range(low_k, high_k + 1)]


BLOCKS = st.tuples(*(st.lists(st.integers(0, side - 1), min_size=2, max_size=2).map(sorted) for side in SHAPE))
NAMES = st.from_regex(r"[a-zäé][a-z0-9]{0,5}( [a-z0-9]{1,4})?", fullmatch=True).filter(lambda name: name != "ignore")
SPELLINGS = st.sampled_from(
    [str, str.upper, str.title, *(lambda name, by=by: name.replace(" ", by) for by in ("_", "-", ""))]
)


@settings(phases=[Phase.generate])  # shrinking through all these files takes minutes
@given(st.lists(st.tuples(NAMES, BLOCKS), min_size=1, max_size=4, unique_by=lambda pair: name_key(pair[0])), st.data())
def test_every_format_gives_the_same_structures(tmp_path_factory, scan, structures, data):
    folder, wanted = tmp_path_factory.mktemp("formats"), Structures.numbered(len(structures), [*dict(structures)])

    def stored():
        """Another order, spelling and set of values for each file, and a structure that the model lacks."""
        entries = data.draw(st.permutations([*structures, ("outer_contour", [(0, side - 1) for side in SHAPE])]))
        values = st.lists(st.integers(1, 65535), min_size=len(entries), max_size=len(entries), unique=True)
        return [
            (data.draw(SPELLINGS)(name), spans, value)
            for (name, spans), value in zip(entries, data.draw(values), strict=True)
        ]

    def rtstruct(entries):
        frame = dcmread(scan.dicom.files[0]).FrameOfReferenceUID
        return write_rtstruct(folder / "rt.dcm", {name: outlined(spans) for name, spans, _ in entries}, AFFINE, frame)

    def seg(entries):
        pixels = np.stack([filled(spans).T for _, spans, _ in entries], -1)
        return write_seg(folder / "seg.dcm", scan, pixels, names=[name for name, *_ in entries])

    def slicer(entries):
        fields = {
            f"Segment{layer}_{key}": entry
            for layer, (name, _, value) in enumerate(entries)
            for key, entry in {"ID": layer, "Name": name, "Layer": layer, "LabelValue": value}.items()
        }
        layers = np.stack([filled(spans) * np.uint16(value) for _, spans, value in entries], -1)
        return write_itk(folder / "a.seg.nrrd", layers, AFFINE, fields=fields)

    def files(entries):
        for name, spans, _ in entries:
            write_nifti(folder / f"masks/{name}.nii", filled(spans), AFFINE)
        return folder / "masks"

    def read(path, naming=None):
        return [mask.within(whole(SHAPE)) for mask in read_masks(open_labels(path), scan, wanted, naming).masks]

    expected = np.stack([filled(spans) for _, spans in structures])
    for write in (rtstruct, seg, slicer, files):
        assert np.array_equal(read(write(stored())), expected), write.__name__

    # A label map holds overlaps as regions: a value for each combination of structures.
    values = np.array([0, *data.draw(st.lists(st.integers(1, 65535), min_size=15, max_size=15, unique=True))])
    combinations = sum(mask << place for place, mask in enumerate(expected))
    regions = {
        data.draw(SPELLINGS)(name): [int(value) for bits, value in enumerate(values) if bits >> place & 1]
        for place, name in data.draw(st.permutations([*enumerate(wanted.names)]))
    }
    path = write_nifti(folder / "map.nii", values[combinations].astype(np.uint16), AFFINE)
    assert np.array_equal(read(path, Structures.parse(regions)), expected)


def test_what_the_model_lacks_is_not_drawn_and_what_the_file_lacks_is_unannotated(tmp_path):
    table = [box((-40, 5), (40, 9), 1)]
    assert counts(write_rtstruct(tmp_path / "a", {"Table": table, "LIVER": SQUARE}, AFFINE)) == [4, None]
    assert counts(write_rtstruct(tmp_path / "b", {"liver": [], "parotid l": SQUARE}, AFFINE)) == [None, 4]


@pytest.mark.parametrize("name", ["Left Parotid", "Parotis_L", "LtParotid"])
def test_a_near_miss_is_refused_until_it_is_an_alias_or_background(tmp_path, name):
    path = write_rtstruct(tmp_path / "rt", {name: SQUARE}, AFFINE)
    with pytest.raises(InputError, match=f'"2": ."Parotid_L", "{name}".'):
        counts(path)
    assert counts(path, naming=Structures.parse({"2": ["Parotid_L", name]})) == [None, 4]
    assert counts(path, naming=Structures.parse({"0": ["background", name], "2": "Parotid_L"})) == [None, None]


@pytest.mark.parametrize(
    ("first", "second", "is_near"),
    [
        ("tumour", "Tumor", True),
        ("nodule", "Nodule 1", True),
        ("kidney_left", "kidney_right", False),
        ("lung", "Lung_L", False),
        ("vertebra_T4", "vertebra_L4", False),
        ("PTV56", "PTV63", False),
    ],
)
def test_another_side_or_number_is_no_near_miss(first, second, is_near):
    assert is_near_miss(first, second) == is_near_miss(second, first) == is_near


def test_a_segment_is_found_by_its_code_if_no_other_has_it(tmp_path, scan):
    pixels = np.stack([filled([(0, 1)] * 3).T, filled([(1, 3)] * 3).T], -1)
    path = write_seg(tmp_path / "a", scan, pixels, names=["Milz", "Leber"], codes=[codes.SCT.Spleen, codes.SCT.Liver])
    assert counts(path) == [27, None]
    assert counts(write_seg(tmp_path / "b", scan, pixels, codes=[codes.SCT.Liver] * 2)) == [None, None]


def test_a_label_map_seg_may_have_any_background(tmp_path, scan):
    dataset = dcmread(write_seg(tmp_path / "a", scan, filled([(0, 1)] * 3).T, "LABELMAP", ["Liver"]))
    dataset.PixelData = np.where(dataset.pixel_array, 0, 9).astype("u1").tobytes()
    dataset.SegmentSequence[0].SegmentNumber, dataset.SegmentSequence[1].SegmentNumber = 9, 0
    dataset.add_new("PixelPaddingValue", "US", 9)
    assert counts(makers.save(dataset, tmp_path / "a")) == [8, None]


def test_a_map_with_names_in_its_header_is_read_by_them(tmp_path):
    labels = filled([(0, 1)] * 3) * np.uint16(300) + filled([(2, 2)] * 3)
    assert counts(write_map(tmp_path / "a", labels[None], GRID, {1: "parotid-l", 300: "Liver", 7: "<&>"})) == [8, 1]


def test_a_file_without_values_gets_those_of_the_data_set(tmp_path):
    file = open_labels(write_rtstruct(tmp_path / "rt", {"liver": SQUARE}, AFFINE))
    assert read_masks(
        file, GRID, ORGANS, Structures.parse({"9": "liver", "4": "parotid l"})
    ).structures.written_values == [9, 4]
    assert read_masks(file, GRID, ORGANS, Structures.parse({"2": "liver"})).structures.written_values == [1, 2]


def test_names_and_numbers_are_never_paired_by_order(tmp_path):
    named = write_rtstruct(tmp_path / "rt", {"liver": SQUARE, "spleen": SQUARE}, AFFINE)
    numbered = write_nifti(tmp_path / "a.nii", filled([(0, 1)] * 3), AFFINE)
    with pytest.raises(InputError, match=r'labels.json .*\{"1": "liver", "2": "spleen"\}'):
        counts(named, Structures.numbered(2))
    with pytest.raises(InputError, match="holds numbers, while the model's structures have names"):
        counts(numbered, ORGANS.model_copy(update={"has_values": False}))
    with pytest.raises(InputError, match="name none of the model's structures"):
        counts(numbered, naming=Structures.parse({"1": "Milz"}))
    assert counts(numbered, naming=Structures.parse({"1": "parotid l", "2": "Liver"})) == [0, 8]


@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        ({"1": "liver", "2": "Liver"}, "stands for several"),
        ({"a": 1, "b": 1}, "has several names"),
        ({"background": 1, "a": 2}, "must have the value 0"),
        ({"70000": "a"}, "65,535"),
        ({"a": 1.5}, "whole number"),
        ({"1": " "}, "needs a name"),
        ({"0": "background"}, "names 0 structures"),
    ],
)
def test_an_ambiguous_list_of_labels_is_refused(labels, cause):
    with pytest.raises(ValueError, match=cause):
        Structures.parse(labels)


def test_names_are_tidied_as_they_are_read():
    assert Structures.parse({"1": " La\u0308sion\u00a0links"}).names == ["Läsion links"]


def test_a_tumour_stays_inside_its_oedema(real_data):
    scan, file = read_image(real_data / "sts_rtstruct/image"), open_labels(real_data / "sts_rtstruct/rtstruct")
    mass, oedema = read_masks(file, scan, Structures.numbered(2, ["gtv mass", "gtv edema"])).masks
    assert oedema.count > mass.count >= mass.shared(oedema) > 0.95 * mass.count
