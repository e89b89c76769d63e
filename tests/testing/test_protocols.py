"""The fault store as Google's, Microsoft's and Hugging Face's own clients see it."""

import pytest

from shardscope.testing import Faults

NAMES = ["d/a b", "d/e/é+", "d/z"]


def test_googles_client_lists_reads_deletes_and_meets_generations_and_tokens(store):
    from google.api_core import exceptions
    from google.auth.credentials import AnonymousCredentials
    from google.cloud import storage

    options = {"api_endpoint": store.endpoints["gs"]}
    bucket = storage.Client("project", AnonymousCredentials(), client_options=options).bucket("bucket")
    for name in NAMES:
        store.put(f"gs://bucket/{name}", name.encode())
    store.set_faults(Faults(page_size=2))
    blobs = list(bucket.list_blobs(prefix="d/"))
    assert [(blob.name, blob.download_as_text()) for blob in blobs] == [(name, name) for name in NAMES]
    assert (store.counts().lists, blobs[0].download_as_bytes(start=2, end=3)) == (2, b"a ")
    assert bucket.get_blob("d/z").generation == blobs[2].generation

    store.put("gs://bucket/d/z", b"new")
    with pytest.raises(exceptions.NotFound):
        blobs[2].download_as_bytes()
    bucket.delete_blob("d/z")
    assert bucket.get_blob("d/z") is None
    store.set_faults(Faults(private=True))
    with pytest.raises(Exception, match="cannot be refreshed"):  # as it tries to after a 401
        bucket.get_blob("d/a b")


def test_microsofts_client_lists_reads_writes_and_meets_etags_and_tokens(store):
    from azure.core import MatchConditions, exceptions
    from azure.storage.blob import ContainerClient

    container = ContainerClient(store.endpoints["az"], "bucket", retry_total=0)
    for name in NAMES:
        container.upload_blob(name, name.encode())
    store.set_faults(Faults(page_size=2))
    blobs = list(container.list_blobs("d/"))
    assert [(b.name, container.download_blob(b.name).readall().decode()) for b in blobs] == [
        (n, n) for n in NAMES
    ]
    assert (store.counts().lists, container.download_blob("d/a b", 2, 2).readall()) == (2, b"a ")

    store.put("az://bucket/d/z", b"new")
    with pytest.raises(exceptions.ResourceModifiedError):
        container.download_blob("d/z", etag=blobs[2].etag, match_condition=MatchConditions.IfNotModified)
    container.delete_blob("d/z")
    assert not container.get_blob_client("d/z").exists()
    store.set_faults(Faults(private=True))
    with pytest.raises(exceptions.ClientAuthenticationError):
        container.download_blob("d/a b")


def test_the_hubs_client_lists_downloads_and_meets_commits_gates_and_limits(store, monkeypatch, tmp_path):
    from huggingface_hub import HfApi, constants, errors, hf_hub_url

    # It reads its variables as it is imported, which may have happened already.
    monkeypatch.setattr(constants, "ENDPOINT", store.endpoints["hf"])
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    template = store.endpoints["hf"] + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    assert hf_hub_url("org/name", "a").startswith("http://127.0.0.1:")
    api, repository = (
        HfApi(store.endpoints["hf"], token=False),
        {"repo_id": "org/name", "repo_type": "dataset"},
    )
    for name in NAMES:
        store.put(f"hf://datasets/org/name/{name}", name.encode())
    commit = api.repo_info(**repository).sha
    assert commit == store.commit("hf://datasets/org/name")
    store.put("hf://datasets/org/name/d/z", b"new")
    store.set_faults(Faults(page_size=2))

    def download(name, revision=None):
        with open(
            api.hf_hub_download(filename=name, revision=revision, cache_dir=tmp_path, **repository)
        ) as file:
            return file.read()

    assert api.list_repo_files(**repository) == NAMES
    assert [download(name, commit) for name in NAMES] + [download("d/z")] == [*NAMES, "new"]
    with pytest.raises(errors.EntryNotFoundError):
        download("absent")
    with pytest.raises(errors.RevisionNotFoundError):
        api.repo_info(revision="v9", **repository)
    store.set_faults(Faults(private=True, api_limit=1))
    with pytest.raises(errors.GatedRepoError):
        download("other")
    api.repo_info(**repository)
    with pytest.raises(errors.HfHubHTTPError, match=r"(?s)429.*Retry after \d+ seconds"):
        api.repo_info(**repository)
