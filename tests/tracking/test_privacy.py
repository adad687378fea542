from pathlib import Path

import pytest

from uqmed.errors import InputError
from uqmed.tracking import Tracker
from uqmed.tracking.names import plain_markdown
from uqmed.tracking.privacy import may_hold_path, setting_as_text, without_credentials


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("dataset_dir", "smith"),
        ("dataset_dir", 202401),
        ("bundle_root", "."),
        ("table", "smith.csv"),
        ("source", "C:\\smith"),
        ("source", "~"),
        ("source", Path("smith")),
        ("sources", [Path("smith")]),
        ("cases", [{"image": "smith.nii.gz"}]),
    ],
)
def test_paths_are_recognised_by_name_type_or_text(name, value):
    assert may_hold_path(name, value)


@pytest.mark.parametrize(
    ("name", "value"),
    [("lr", 1e-3), ("method", "bayescap"), ("channels", [16, 32]), ("version/torch", "2.13.0.dev20260101+cpu")],
)
def test_ordinary_settings_are_not_paths(name, value):
    assert not may_hold_path(name, value)


@pytest.mark.parametrize(
    ("uri", "shown"),
    [
        ("https://ann:secret@mlflow.example:5000/a", "https://mlflow.example:5000/a"),
        ("https://ann:se/c@r#et@mlflow.example", "https://mlflow.example"),
        ("postgresql://db.example/runs?password=secret", "postgresql://db.example/runs"),
        ("postgresql://db.example/runs?user=a@b&password=secret", "postgresql://***"),
    ],
)
def test_credentials_leave_a_uri(uri, shown):
    assert without_credentials(uri) == setting_as_text("tracking_uri", uri) == shown


def test_a_setting_named_as_a_secret_is_masked():
    assert setting_as_text("hub/api_key", "abc") == "***"


def test_a_refused_uri_is_quoted_without_its_password(tmp_path):
    with pytest.raises(InputError, match=r"'mlflow\.example:5000'"):
        Tracker(tmp_path, tracking_uri="ann:secret@mlflow.example:5000", run_name="job")


@pytest.mark.parametrize("uri", ["http://127.0.0.1:5000", "postgresql://db.example/runs", "databricks"])
def test_anything_but_sqlite_is_remote(tmp_path, uri):
    # Only entering the tracker would connect.
    assert Tracker(tmp_path, tracking_uri=uri, run_name="job").ui_command == uri


def test_a_name_in_a_description_stays_text():
    assert plain_markdown(["![x](a) <b>", "a_b"]) == "!&#91;x&#93;(a) &#60;b&#62;\n\na&#95;b"
