"""Object stores: few requests, many at once, and nothing lost to a passing failure."""

import os

import fsspec
import numpy as np
import pytest
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from benchmarks.s3_server import CUT, DROP, S3Server
from pipeline.inputs import read
from pipeline.inputs.find import find
from pipeline.inputs.remote import fetch, file_systems, objects, retries
from pipeline.items import File
from stores import FeatureStore, InputError, Pool5Error
from stores.upkeep.verify import verify
from tests.pipeline.inputs.test_inputs import ARCHIVES, PHOTOS, items
from tests.pipeline.pictures import jpeg, write

PHOTO = jpeg(0)


@pytest.fixture
def s3(monkeypatch):
    monkeypatch.setattr(retries, "FIRST_PAUSE", 1e-5)
    file_systems._file_system.cache_clear()
    with S3Server() as server:
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        yield server
    file_systems._file_system.cache_clear()


def put(s3, files):
    s3.objects |= {f"crawls/{key}": data for key, data in files.items()}
    return [File("s3://crawls", key, len(data), 0, 0) for key, data in files.items()]


def numbered(count):
    return {f"{number}.jpg": PHOTO + bytes(number) for number in range(count)}


def test_each_object_takes_one_request_and_many_are_made_at_once(s3):
    files = put(s3, photos := numbered(300))
    s3.latency = 0.3
    assert [(item.path, item.data) for item in read.read(files)] == list(photos.items())
    assert s3.requests == {"GET": 300}
    assert 32 < s3.most_at_once <= file_systems.REQUESTS_AT_ONCE


def test_the_bytes_fetched_ahead_are_bounded(s3, monkeypatch):
    files = put(s3, dict.fromkeys(numbered(30), PHOTO))
    monkeypatch.setattr(fetch, "AHEAD_BYTES", 4 * len(PHOTO))
    s3.latency = 0.01
    ahead = [s3.requests["GET"] - done for done, _ in enumerate(read.read(files))]
    assert len(ahead) == 30 and max(ahead) <= 4


@pytest.mark.parametrize("key", ["a::b.jpg", "a b+c%20#?&=.jpg", "猫~*.jpg", "https://host//x/../y.jpg"])
def test_a_repeated_request_is_signed_for_its_own_key_and_the_buckets_region(s3, key, monkeypatch):
    put(s3, {"first.jpg": PHOTO, f"odd/{key}": jpeg(1)})
    s3.region = "eu-west-3"
    assert items("s3://crawls/first.jpg") == {"first.jpg": PHOTO}
    monkeypatch.setattr("s3fs.S3FileSystem._cat_file", None)  # so only the repeated request can fetch it
    assert items("s3://crawls/odd") == {key: jpeg(1)}

    seen = s3.last_request
    _, _, names, signature = seen.headers["Authorization"].replace(",", "").split()
    headers = {name: seen.headers[name] for name in names.removeprefix("SignedHeaders=").split(";")}
    request = AWSRequest("GET", s3.environment["AWS_ENDPOINT_URL"] + seen.raw_path, headers)
    request.context["timestamp"] = seen.headers["X-Amz-Date"]
    signer = S3SigV4Auth(Credentials("dummy", "dummy"), "s3", "eu-west-3")
    text = signer.string_to_sign(request, signer.canonical_request(request))
    assert signature == f"Signature={signer.signature(text, request)}"


def test_credentials_and_the_endpoint_can_come_from_a_profile(s3, tmp_path, monkeypatch):
    put(s3, {"a.jpg": PHOTO})
    profile = f"endpoint_url={s3.environment['AWS_ENDPOINT_URL']}\naws_access_key_id=mine\naws_secret_access_key=dummy"
    (tmp_path / "config").write_text(f"[profile night]\n{profile}\n")
    for name in ("ENDPOINT_URL", "ENDPOINT_URL_S3", "ACCESS_KEY_ID", "SECRET_ACCESS_KEY"):
        monkeypatch.delenv(f"AWS_{name}")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_PROFILE", "night")
    assert file_systems.locate("s3://crawls")[0].s3.meta.endpoint_url == s3.environment["AWS_ENDPOINT_URL"]
    assert items("s3://crawls") == {"a.jpg": PHOTO}
    assert "Credential=mine/" in s3.last_request.headers["Authorization"]


@pytest.mark.parametrize("failures", [[503] * 7, [500, 429, DROP, DROP, DROP, 502, (400, "RequestTimeout")], [CUT] * 2])
def test_passing_failures_lose_no_object(s3, failures):
    files = put(s3, {"a.jpg": PHOTO})
    for _ in ("the first request", "a repeated one"):
        s3.failures["GET"].extend(failures)
        assert [item.data for item in read.read(files)] == [PHOTO]
        assert not s3.failures["GET"]


def test_seven_503s_lose_nothing_in_a_listing_a_look_up_or_a_large_archive(s3, tmp_path, monkeypatch):
    monkeypatch.setattr("benchmarks.s3_server.PAGE", 2)
    monkeypatch.setattr(fetch, "WHOLE_BYTES", 10_000)
    put(s3, {f"jan/{name}": data for name, data in PHOTOS.items()} | {"a.tar": ARCHIVES["a.tar"]})
    for url in ("s3://crawls/jan", "s3://crawls/jan/*.jpg"):
        s3.failures["LIST"].extend([None, *[503] * 7])
        assert items(url) == PHOTOS

    (tmp_path / "list").write_text("s3://crawls/a.tar")
    s3.failures["HEAD"].extend([*[503] * 7, None, *[503] * 7])
    s3.failures["RANGE"].extend([None, *[503] * 7])
    assert items(tmp_path / "list") == {f"a.tar/{name}": data for name, data in PHOTOS.items()}
    assert not any(s3.failures.values())


def test_seven_failures_cost_a_few_seconds():
    policy = retries.Retries()
    assert 2 < sum(policy.pause(attempt, policy.deadline(), "503") for attempt in range(1, 8)) < 6


def test_a_listing_that_keeps_failing_is_an_error_and_never_a_shorter_listing(s3):
    put(s3, {"a/1.jpg": PHOTO, "b/2.jpg": PHOTO})
    assert len(items("s3://crawls/*/*.jpg")) == 2
    s3.failures["LIST"].extend([None] * (s3.requests["LIST"] - 1) + [503] * 100)
    with pytest.raises(Pool5Error, match=r"Cannot list .*503"):
        find(["s3://crawls/*/*.jpg"], "store")


def test_one_objects_fault_is_its_own(s3):
    files = put(s3, numbered(4))
    s3.failures["GET"].extend([500] * retries.ATTEMPTS)
    s3.forbidden.add("crawls/2.jpg")
    del s3.objects["crawls/3.jpg"]
    failing, fine, forbidden, gone = [item for file in files for item in read.read([file])]
    assert fine.data and failing.retry and forbidden.retry and gone.retry
    assert "500" in failing.reason and "AccessDenied" in forbidden.reason and "vanished" in gone.reason


@pytest.mark.parametrize("code", ["ExpiredToken", "InvalidAccessKeyId"])
def test_refused_credentials_end_the_run_with_no_retry(s3, code):
    files = put(s3, numbered(1))
    s3.failures["GET"].extend([(403, code)] * 100)
    with pytest.raises(Pool5Error, match=f"refuses the credentials .{code}"):
        list(read.read(files))
    assert s3.requests == {"GET": 1}


def test_a_store_that_always_fails_ends_the_run_and_is_then_left_alone(s3):
    files = put(s3, numbered(100))
    s3.failures["GET"].extend([503] * 10_000)
    with pytest.raises(Pool5Error, match=r"not answering.*503"):
        for file in files:
            list(read.read([file]))
    with pytest.raises(Pool5Error, match="not answering"):
        list(read.read(files))
    assert s3.requests == {"GET": retries.LOST_IN_A_ROW * retries.ATTEMPTS}


def test_an_endpoint_that_has_gone_ends_the_run(s3):
    files = put(s3, numbered(3))
    assert len(list(read.read(files))) == 3
    s3.__exit__()
    with pytest.raises(Pool5Error, match=r"not answering.*AWS_ENDPOINT_URL"):
        list(read.read(files))


def test_brackets_colons_and_braces(s3, tmp_path):
    put(s3, {f"jan [1]/{name}": PHOTO for name in ("00.jpg", "01.jpg", "02.jpg", "a::b/c::d.png")})
    put(s3, {"jan 1/other.jpg": PHOTO})
    assert len(items("s3://crawls/jan [1]/")) == 4
    assert list(find(["s3://crawls/jan [1]/{00..01}.jpg"], "store").sources) == ["s3://crawls/jan [1]"]
    assert list(items("s3://crawls/jan [1]/{00..01}.jpg")) == ["00.jpg", "01.jpg"]
    assert list(items("s3://crawls/jan [1]/*.{jpg,gif}")) == ["00.jpg", "01.jpg", "02.jpg"]
    assert list(items("s3://crawls/jan [0-9]")) == ["jan 1/other.jpg"]
    assert items("s3://crawls/jan [1]/a::b") == {"c::d.png": PHOTO}
    (tmp_path / "list").write_text("s3://crawls/jan [1]/a::b/c::d.png")
    assert items(tmp_path / "list") == {"jan [1]/a::b/c::d.png": PHOTO}
    with pytest.raises(InputError, match=r"nothing at s3://crawls/jan .1./03.jpg"):
        items("s3://crawls/jan [1]/{00..03}.jpg")


def test_system_folders_are_not_fetched_unless_they_are_named(s3):
    put(s3, {"a.jpg": PHOTO, "@eaDir/a.jpg/small.jpg": jpeg(1)})
    assert items("s3://crawls") == {"a.jpg": PHOTO, "@eaDir/a.jpg/small.jpg": "system file"}
    assert s3.requests["GET"] == 1
    assert items("s3://crawls/@eaDir") == {"a.jpg/small.jpg": jpeg(1)}
    assert items("s3://crawls", "s3://crawls/@eaDir")["@eaDir/a.jpg/small.jpg"] == jpeg(1)


def test_other_protocols(tmp_path):
    files = {"a.jpg": PHOTO, "b::c.jpg": jpeg(1)}
    assert items(f"file://{write(tmp_path, files)}") == files
    memory = fsspec.filesystem("memory")
    memory.pipe({f"/crawl/{name}": data for name, data in files.items()})
    assert items("memory://crawl/*.jpg") == files
    memory.rm("/crawl", recursive=True)


@pytest.fixture
def bucket(monkeypatch):
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    settings = {"ACCESS_KEY_ID": "test", "SECRET_ACCESS_KEY": "test", "EC2_METADATA_DISABLED": "true"}
    for name, value in (settings | {"ENDPOINT_URL": f"http://127.0.0.1:{server.get_host_and_port()[1]}"}).items():
        monkeypatch.setenv(f"AWS_{name}", value)
    file_systems._file_system.cache_clear()
    system = fsspec.filesystem("s3")
    system.mkdir("crawls")
    yield system
    system.rm("crawls", recursive=True)
    type(system).clear_instance_cache()
    file_systems._file_system.cache_clear()
    server.stop()


@pytest.mark.parametrize("workers", [None, 2])
def test_s3_mixed_with_local_files(workers, bucket, extract, tmp_path, monkeypatch):
    monkeypatch.setattr(fetch, "WHOLE_BYTES", 10_000)  # so that archives are read in blocks
    loose = FeatureStore(extract(write(tmp_path / "loose", PHOTOS), store=tmp_path / "loose store").store)
    holders = ["a.tar", "a.zip", "a.parquet", "files"]
    for name, data in (ARCHIVES | {f"files/{name}": data for name, data in PHOTOS.items()}).items():
        bucket.pipe_file(f"crawls/jan/{name}", data)
    summary = extract(["s3://crawls/jan/", write(tmp_path / "local", ARCHIVES)], workers=workers)
    assert (summary.seen, summary.stored, summary.computed) == (65, 65, 5)
    store = FeatureStore(summary.store)
    for holder in holders:
        found = store.features("resnet50", [f"s3://crawls/jan/{holder}/{name}" for name in PHOTOS])
        np.testing.assert_allclose(found, loose.features("resnet50", list(PHOTOS)), atol=0.05)
    assert len(store.arrays("resnet50")) == 5 and verify(store.root).problems == []

    bucket.pipe_file("crawls/jan/files/000000000.jpg", jpeg(30))
    summary = extract("s3://crawls/jan")
    assert (summary.unchanged, summary.computed) == (34, 1)
    assert extract("s3://crawls/jan/*.tar").unchanged == extract("s3://crawls/jan/a.zip").unchanged == 5
    bucket.pipe_file("crawls/mar/a.zip", ARCHIVES["a.zip"])
    (listing := tmp_path / "list.txt").write_text("s3://crawls/mar/a.zip\ns3://crawls/gone.jpg")
    assert [(run.stored, run.to_retry, run.unchanged) for run in (extract(listing), extract(listing))] == [
        (5, 1, 0),
        (5, 1, 5),
    ]
    with pytest.raises(Pool5Error, match="s3://crawls/feb"):
        extract("s3://crawls/feb")


def test_without_an_etag_a_change_within_one_second_is_seen(tmp_path):
    stamps = set()
    for fraction in (0.25, 0.5):
        os.utime(write(tmp_path, {"a.jpg": b"same size"}) / "a.jpg", (1e9 + fraction, 1e9 + fraction))
        (file,) = objects.list_url(f"file://{tmp_path}")
        stamps.add(file.stamp)
    assert len(stamps) == 2
