"""Filesystems of fsspec, where they differ from other stores."""

import json
import zipfile

import fsspec
import pyarrow.fs
import pytest
from fsspec.implementations.arrow import ArrowFSWrapper
from fsspec.implementations.local import LocalFileSystem

import shardscope
from shardscope import ConfigurationError
from shardscope.stream.client import Client
from shardscope.testing import tar_bytes
from tests.support.shards import batches_of, flat, number_of, sample, write_shards

QUICK = shardscope.Retry(backoff_seconds=0.001)


@pytest.mark.parametrize("source", ["d", "d/*.tar", "zip://d/"])
def test_workers_do_not_share_the_open_file_of_an_archive(tmp_path, source):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for shard in range(8):
            archive.writestr(f"d/{shard}.tar", tar_bytes(map(sample, range(20 * shard, 20 * shard + 20))))
    filesystem = fsspec.filesystem("zip", fo=str(tmp_path / "a.zip"))
    dataset = shardscope.StreamingDataset(source, transform=number_of, filesystem=filesystem)
    loader = shardscope.DataLoader(dataset, batch_size=10, num_workers=2)
    assert sorted(flat(batches_of(loader))) == [*range(160)]


def test_a_failure_is_retried_and_no_folder_is_passed_over(tmp_path):
    failures = ["ls", "ls", "cat_file"]

    class Flaky(LocalFileSystem):
        def fail(self, call):
            if call in failures:
                failures.remove(call)
                raise ConnectionResetError

        def ls(self, path, **options):
            if path.endswith("inner"):
                self.fail("ls")
            return super().ls(path, **options)

        def cat_file(self, path, **options):
            self.fail("cat_file")
            return super().cat_file(path, **options)

    write_shards(tmp_path, [2])
    write_shards(tmp_path / "inner", [2], first=2)
    dataset = shardscope.StreamingDataset(tmp_path, transform=number_of, filesystem=Flaky(), retry=QUICK)
    assert (list(dataset), failures) == ([0, 1, 2, 3], [])


def test_keys_deep_in_the_options_stay_out_of_errors(tmp_path):
    class Telling(LocalFileSystem):
        def cat_file(self, path, **options):
            raise PermissionError(f"refused {self.storage_options}")

    options = {"aws_secret_access_key": "deep-secret", "headers": {"Authorization": "Bearer deeper"}}
    (tmp_path / "a").write_bytes(b"text")
    with pytest.raises(shardscope.ShardscopeError, match="refused") as caught:
        shardscope.open(tmp_path / "a", filesystem=Telling(client_kwargs=options)).read()
    assert "deep-secret" not in str(caught.value) and "deeper" not in str(caught.value)


def test_a_file_that_is_replaced_during_a_read_is_noticed(tmp_path):
    class Overwritten(LocalFileSystem):
        def cat_file(self, path, **options):
            (tmp_path / "a").write_bytes(b"second version")
            return super().cat_file(path, **options)

    (tmp_path / "a").write_bytes(b"first")
    with pytest.raises(shardscope.ObjectChangedError):
        shardscope.open(tmp_path / "a", filesystem=Overwritten())


def test_a_filesystems_password_is_not_shown(tmp_path):
    class Refusing(LocalFileSystem):
        def info(self, path):
            raise PermissionError(f"{self.storage_options['password']} is wrong")

    with pytest.raises(shardscope.CredentialsError, match=r"\*\*\* is wrong"):
        shardscope.open("a", filesystem=Refusing(password="my password"))


def test_mistakes_are_named():
    fsspec.register_implementation("lake", "absent.Lake", errtxt="Install lakefs")
    for call, said in [
        (lambda: shardscope.open("lake://a/b"), "Install lakefs"),
        (lambda: shardscope.open("a", filesystem="s3"), "must be an fsspec filesystem"),
        (lambda: shardscope.open("simplecache::s3://bucket/a"), "chain.*filesystem="),
        (lambda: shardscope.open("zip://a::s3://bucket/b.zip"), "chain.*filesystem="),
        (lambda: shardscope.open("fsspec://a"), "filesystem="),
        (lambda: Client({"filesystem": fsspec.filesystem("memory")}).stat("/a"), "fsspec://PATH"),
    ]:
        with pytest.raises(ConfigurationError, match=said):
            call()


def test_an_at_sign_in_a_path_is_no_login(tmp_path):
    sources = [f"{name}@work" for name in ("me", "you")]
    for first, name in enumerate(sources):
        write_shards(tmp_path / name, [1], first=first)
    inside = fsspec.filesystem("dir", path=str(tmp_path), fs=LocalFileSystem())
    assert list(shardscope.StreamingDataset(sources, transform=number_of, filesystem=inside)) == [0, 1]


def test_a_file_has_one_version_in_every_run_that_builds_the_same_chain_of_filesystems(tmp_path):
    def built(folder):
        (tmp_path / folder).mkdir(exist_ok=True)
        if not (tmp_path / folder / "a").exists():
            (tmp_path / folder / "a").hardlink_to(tmp_path / "a")
        inner = LocalFileSystem(skip_instance_cache=True)
        outer = fsspec.filesystem("dir", path=str(tmp_path / folder), fs=inner, skip_instance_cache=True)
        return Client({"filesystem": outer})

    (tmp_path / "a").write_bytes(b"data")
    clients = [built(folder) for folder in ("one", "one", "other")]
    first, again, other = (client.stat("fsspec://a").version for client in clients)
    assert first == again != other


def arrow(folder):
    inner = pyarrow.fs.SubTreeFileSystem(str(folder), pyarrow.fs.LocalFileSystem())
    return ArrowFSWrapper(inner, skip_instance_cache=True)


@pytest.mark.parametrize("within_dir", [False, True])
def test_arrows_filesystems_such_as_hdfs_are_written_and_read(tmp_path, within_dir):
    filesystem = fsspec.filesystem("dir", path="top", fs=arrow(tmp_path)) if within_dir else arrow(tmp_path)
    with shardscope.ShardWriter("out", filesystem=filesystem) as writer:
        for number in range(3):
            writer.write(sample(number))
    assert list(shardscope.StreamingDataset("out", transform=number_of, filesystem=filesystem)) == [0, 1, 2]


def test_a_file_has_one_version_on_equal_filesystems_of_arrow(tmp_path):
    (tmp_path / "a").write_bytes(b"data")
    (tmp_path / "other").mkdir()
    (tmp_path / "other/a").hardlink_to(tmp_path / "a")
    clients = [Client({"filesystem": arrow(each)}) for each in (tmp_path, tmp_path, tmp_path / "other")]
    first, again, other = (client.stat("fsspec://a").version for client in clients)
    assert first == again != other


@pytest.mark.parametrize("within_dir", [False, True])
def test_a_cached_listing_hides_no_change(tmp_path, within_dir):
    class Remembering(LocalFileSystem):
        """As adlfs: `info` answers from the folder's listing, and only the very path is invalidated."""

        def ls(self, path, **options):
            path = self._strip_protocol(path)
            if path not in self.dircache:
                self.dircache[path] = super().ls(path, detail=True)
            return self.dircache[path]

        def info(self, path, **options):
            listed = isinstance(path, str) and self._ls_from_cache(path)
            return listed[0] if listed else super().info(path)

        def invalidate_cache(self, path=None):
            self.dircache.pop(path, None)

    (tmp_path / "a").write_bytes(b"first version")
    inner = Remembering()
    client = Client(
        {"filesystem": fsspec.filesystem("dir", path=str(tmp_path), fs=inner) if within_dir else inner}
    )
    folder = "fsspec://" if within_dir else f"fsspec://{tmp_path}/"
    (info,) = client.list(folder)
    (tmp_path / "b").touch()
    assert len(client.list(folder)) == 2
    (tmp_path / "a").write_bytes(b"the second version")
    with pytest.raises(shardscope.ObjectChangedError):
        client.read(info, 6, 13)


@pytest.fixture
def hub_filesystem(monkeypatch):
    import huggingface_hub.constants

    def make(endpoint):
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", endpoint)  # for what it asks on its own
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"  # made from the real one on import
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        return huggingface_hub.HfFileSystem(endpoint=endpoint, token=False)

    return make


def test_the_hubs_filesystem_lists_a_folder_once_and_still_notices_a_change(clouds, hub_filesystem):
    for name in "abc":
        clouds.put(f"hf://datasets/org/name/d/{name}", b"first")
    client = Client({"filesystem": hub_filesystem(clouds.endpoints["hf"])})
    listed = client.list("fsspec://datasets/org/name/d/")
    earlier = len(clouds.requests())
    assert [bytes(client.read(info, 0, 5)) for info in listed] == [b"first"] * 3
    assert not any("recursive" in each.query for each in clouds.requests()[earlier:])
    clouds.put("hf://datasets/org/name/d/a", b"other")
    with pytest.raises(shardscope.ObjectChangedError):
        client.read(listed[0], 0, 5)


def test_a_file_in_a_bucket_of_the_hub_has_its_hash_as_its_version(serve, hub_filesystem):
    file, listings = {"type": "file", "path": "a", "size": 4, "xetHash": "first"}, []
    bucket = {
        "id": "org/name",
        "private": False,
        "createdAt": "2026-01-01T00:00:00Z",
        "size": 4,
        "totalFiles": 1,
    }

    def answer(request):
        request.rfile.read(int(request.headers["Content-Length"] or 0))
        path = request.path.partition("?")[0].removeprefix("/api/buckets/org/name")
        listings.extend([path] * (path == "/tree"))
        found = {"": bucket, "/tree": [file], "/paths-info": [file]}.get(path)
        request.reply(200 if found else 404, json.dumps(found).encode())

    client = Client({"filesystem": hub_filesystem(serve(answer, do_POST=answer))})
    (info,) = client.list("fsspec://buckets/org/name/")
    assert [client.stat(info.url) for _ in range(3)] == [info] * 3 and len(listings) == 1
    file["xetHash"] = "second"
    assert info.version != client.stat(info.url).version
