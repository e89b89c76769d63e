"""Filesystems of fsspec, where they differ from other stores."""

import zipfile

import fsspec
import pytest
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
