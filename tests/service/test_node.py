"""The DICOM node against pynetdicom, DCMTK and Orthanc, all on loopback."""

import errno
import json
import shutil
import socket
import ssl
import subprocess
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import pydicom
import pytest
from pydicom.uid import KeyObjectSelectionDocumentStorage, MRImageStorage, ParametricMapStorage
from pynetdicom import AE, AllStoragePresentationContexts, evt
from pynetdicom.sop_class import Verification

from tests.io.makers import make_affine, make_volume, write_dicom_series
from tests.service.makers import eventually, free_port
from uqmed.service import node
from uqmed.service.settings import ServiceSettings

HOST, ORTHANC = "127.0.0.1", Path("/usr/sbin/Orthanc")
DCMTK = "/usr/bin:/usr/local/bin"  # pynetdicom installs programs of the same names


@pytest.fixture
def port():
    return free_port()


@pytest.fixture
def slices(tmp_path):
    return lambda **tags: write_dicom_series(tmp_path / "sent", make_volume((12, 12, 4)), make_affine(), **tags)


@pytest.fixture
def mri(mri_run, port):
    return {"ckpt_dir": mri_run, "dicom_port": port}


@pytest.fixture
def bare_node(inbox, port):
    """One without a model."""
    nodes = []

    def opened(**settings):
        nodes.append(node.Node(inbox, ServiceSettings(dicom_port=port, **settings)))
        nodes[-1].open()

    yield opened
    for one in nodes:
        one.close()


@contextmanager
def associated(port, title="SENDER", **options):
    entity = AE(title)
    for kind in (Verification, MRImageStorage):
        entity.add_requested_context(kind)
    association = entity.associate(HOST, port, ae_title="UQMED", **options)
    yield association
    association.release()


def send(port, files):
    with associated(port) as association:
        return [association.send_c_store(path).get("Status") for path in files]


def echoes(port, **options):
    with associated(port, **options) as association:
        return association.is_established and association.send_c_echo().get("Status") == 0


def stored(folder):
    return sorted(folder.rglob("*.dcm"))


def released(inbox):
    eventually(lambda: not any(inbox.rglob(".transfer")))


def sent_all(service):
    eventually(lambda: not any((service.out / ".results/service/outbox").glob("[!.]*")))


@contextmanager
def archive(port, refuses=(), tls=None):
    got, entity = [], AE("ARCHIVE")
    entity.supported_contexts = [one for one in AllStoragePresentationContexts if one.abstract_syntax not in refuses]
    handlers = [(evt.EVT_C_STORE, lambda event: got.append(event.dataset) or 0)]
    server = entity.start_server((HOST, port), block=False, evt_handlers=handlers, ssl_context=tls)
    try:
        yield got
    finally:
        server.shutdown()


@pytest.mark.filterwarnings("ignore:Invalid value")
def test_an_object_is_on_disk_when_it_is_acknowledged_and_no_tag_becomes_a_path(bare_node, port, inbox, slices):
    bare_node()
    dataset = pydicom.dcmread(slices()[0])
    dataset.SeriesInstanceUID = dataset.SOPInstanceUID = dataset.PatientID = "../escaped"
    with associated(port) as association:
        assert association.send_c_echo().Status == association.send_c_store(dataset).Status == 0
        (path,) = stored(inbox)
        assert association.send_c_store(dataset).Status == 0 and stored(inbox) == [path]
    assert pydicom.dcmread(path).PixelData == dataset.PixelData and not list(inbox.parent.rglob("*escaped*"))


def test_a_full_disk_is_not_acknowledged(bare_node, port, inbox, slices, monkeypatch, caplog):
    def full(*paths):
        raise OSError(errno.ENOSPC, "No space left on device")

    bare_node()
    monkeypatch.setattr(node, "flush_to_disk", full)
    assert send(port, slices()) == [0xA700] * 4
    assert not stored(inbox) and caplog.text.count("No space left") == 1


def test_the_limits_hold(bare_node, port, inbox, slices, tmp_path):
    bare_node(dicom_max_mb=0.02, dicom_max_associations=1)
    with associated(port) as first:
        assert not echoes(port)
        assert [first.send_c_store(path).Status for path in slices() * 8] == [0] * 32
        (large,) = write_dicom_series(tmp_path / "large", make_volume((128, 128, 1)), make_affine())
        assert "Status" not in first.send_c_store(large)
    assert len(stored(inbox)) == 4 and eventually(lambda: echoes(port))


@pytest.mark.parametrize(
    ("callers", "is_admitted"), [("SENDER@127.0.0.1", True), ("127.0.0.0/8", True), ("PACS@127.0.0.1,127.0.0.2", False)]
)
def test_only_listed_callers_are_admitted(bare_node, port, callers, is_admitted):
    bare_node(dicom_callers=callers)
    assert echoes(port) == is_admitted


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    if not shutil.which("openssl"):
        pytest.skip("OpenSSL is not installed")
    cert, key = (tmp_path_factory.mktemp("tls") / name for name in ("cert.pem", "key.pem"))
    words = f"req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:{HOST}".split()
    subprocess.run(["openssl", *words, "-out", cert, "-keyout", key], check=True, capture_output=True)
    return {"dicom_cert": cert, "dicom_key": key, "dicom_ca": cert}


def test_with_tls_both_ways_need_a_certificate(serve, mri, port, inbox, slices, certificate):
    own, destination = ServiceSettings(**certificate), free_port()
    service = serve("mri_t1_t2_bayescap", **mri, **certificate, dicom_destination=f"ARCHIVE@{HOST}:{destination}")
    anonymous = ssl.create_default_context(cafile=certificate["dicom_ca"])
    assert not echoes(port) and not echoes(port, tls_args=(anonymous, HOST))
    with archive(destination, tls=own.tls(is_server=True)) as got:
        with associated(port, tls_args=(own.tls(is_server=False), HOST)) as association:
            assert all(association.send_c_store(path).Status == 0 for path in slices(ImagesInAcquisition=4))
        released(inbox)
        service.wait()
        sent_all(service)
    assert len(got) == 5


def test_results_outlive_a_dead_destination_and_a_restart(serving, mri, port, inbox, slices, caplog):
    destination = free_port()
    settings = mri | {"dicom_destination": f"ARCHIVE@{HOST}:{destination}"}
    with serving("mri_t1_t2_bayescap", **settings) as service:
        send(port, slices(ImagesInAcquisition=4))
        released(inbox)
        assert service.wait()["status"].tolist() == ["ok"]
        eventually(lambda: "ARCHIVE cannot be reached" in caplog.text)
    with archive(destination, refuses=[ParametricMapStorage]) as first, serving("mri_t1_t2_bayescap", **settings):
        eventually(lambda: "takes no Parametric Map" in caplog.text)
    with archive(destination) as second, serving("mri_t1_t2_bayescap", **settings) as service:
        sent_all(service)
    written = sorted(pydicom.dcmread(path).SOPInstanceUID for path in stored(service.out / "cases"))
    assert sorted(one.SOPInstanceUID for one in first + second) == written and len(second) == 1


def test_silent_peers_hold_up_neither_cases_nor_the_end(serving, mri, port, inbox, slices):
    with socket.create_server((HOST, 0)) as deaf:
        destination = f"ARCHIVE@{HOST}:{deaf.getsockname()[1]}"
        with serving("mri_t1_t2_bayescap", **mri, dicom_destination=destination) as service:
            mute = socket.create_connection((HOST, port))
            mute.send(b"\x01")
            for count in (1, 2):
                send(port, slices(ImagesInAcquisition=4))
                released(inbox)
                assert len(service.wait()) == count
            called = deaf.accept()[0]
        for peer in (mute, called):
            with peer, suppress(ConnectionResetError):
                peer.settimeout(20)  # a third of the time after which the node would give up by itself
                assert all(iter(lambda: peer.recv(9999), b""))  # noqa: B023


def test_a_broken_transfer_is_not_sent_on_and_late_slices_reject_what_was(serve, mri, port, inbox, slices):
    destination, files = free_port(), slices()
    service = serve(
        "mri_t1_t2_bayescap", **mri, dicom_destination=f"ARCHIVE@{HOST}:{destination}", series_complete_after=0
    )
    with archive(destination) as got:
        with associated(port) as association:
            assert all(association.send_c_store(path).Status == 0 for path in files[:3])
            assert service.wait(10).empty
            association.abort()
        assert "broke off" in service.wait(60)["message"].item()
        sent_all(service)
        assert not got
        for part in (files[:3], files[3:]):
            send(port, part)
            released(inbox)
            assert "broke off" not in service.wait()["message"].item()
            sent_all(service)
    early, note, late = got[:4], got[4], got[5:]
    assert note.SOPClassUID == KeyObjectSelectionDocumentStorage and len(late) == 5
    assert note.ConceptNameCodeSequence[0].CodeValue == "113001"
    named = {one.value for one in note.iterall() if one.keyword == "ReferencedSOPInstanceUID"}
    assert named == {one.SOPInstanceUID for one in early}


@pytest.mark.skipif(not shutil.which("storescu", path=DCMTK), reason="DCMTK is not installed")
def test_dcmtk_echoes_and_stores_and_the_row_is_that_of_infer(serve, run, mri, port, inbox, slices, tmp_path):
    service, files = serve("mri_t1_t2_bayescap", **mri), slices(ImagesInAcquisition=4)
    echo, store = (shutil.which(name, path=DCMTK) for name in ("echoscu", "storescu"))
    subprocess.run([echo, HOST, str(port)], check=True)
    for options in ([], ["--propose-implicit"]):
        subprocess.run([store, *options, "-aec", "UQMED", HOST, str(port), *files], check=True)
        released(inbox)
        served = service.wait().loc["series-0001"]
    assert len(service.rows) == 1
    run("mri_t1_t2_bayescap", "infer", files[0].parent, tmp_path / "inferred", ckpt_dir=mri["ckpt_dir"])
    service.out = tmp_path / "inferred"
    assert served.drop(["arrived", "audit"]).to_dict() == service.rows.loc["series-0001"].to_dict()


@pytest.mark.skipif(not ORTHANC.exists(), reason="Orthanc is not installed")
def test_orthanc_sends_a_study_and_gets_its_results(serve, mri, port, inbox, slices, tmp_path):
    http, dicom = free_port(), free_port()
    config = {
        **{name: str(tmp_path / "orthanc") for name in ("StorageDirectory", "IndexDirectory")},
        **{"HttpPort": http, "DicomPort": dicom, "RemoteAccessAllowed": False, "AuthenticationEnabled": False},
        "DicomModalities": {"uqmed": ["UQMED", HOST, port]},
        "DicomCheckModalityHost": True,
        "DicomAlwaysAllowStore": False,
    }
    (tmp_path / "orthanc.json").write_text(json.dumps(config))
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(path, content=None):
        with suppress(OSError), opener.open(f"http://{HOST}:{http}/{path}", content) as answer:
            return json.load(answer)

    service = serve(
        "mri_t1_t2_bayescap", **mri, dicom_callers=f"ORTHANC@{HOST}", dicom_destination=f"ORTHANC@{HOST}:{dicom}"
    )
    with subprocess.Popen([ORTHANC, tmp_path / "orthanc.json"], stderr=subprocess.DEVNULL) as orthanc:
        try:
            eventually(lambda: ask("system"))
            (study,) = {ask("instances", path.read_bytes())["ParentStudy"] for path in slices(ImagesInAcquisition=4)}
            assert ask("modalities/uqmed/echo", b"{}") == {}
            for _ in range(2):  # the second time with the results, which must not go round
                assert ask("modalities/uqmed/store", study.encode())["FailedInstancesCount"] == 0
                released(inbox)
                assert service.wait(60)["status"].to_dict() == {"series-0001": "ok"}
                sent_all(service)
                assert len(ask(f"studies/{study}")["Series"]) == 3 and len(ask("instances")) == 9
        finally:
            orthanc.terminate()
