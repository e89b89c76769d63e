"""botocore sessions that are quick to make clients from. Import this late: botocore is slow to import."""

import functools
import json
import os
from collections.abc import Callable
from typing import Any

import botocore.loaders
import botocore.session


class _PlainJson(botocore.loaders.JSONFileLoader):  # type: ignore[misc]
    """botocore parses into OrderedDicts, which is slower and burdens the garbage collector."""

    def _load_file(self, full_path: str, open_method: Callable[..., Any]) -> Any:
        if not os.path.isfile(full_path):
            return None
        with open_method(full_path, "rb") as file:
            return json.load(file)


class _EveryName(list[str]):
    def __contains__(self, name: object) -> bool:
        return True


class _Models(botocore.loaders.Loader):  # type: ignore[misc]
    def list_available_services(self, type_name: str) -> list[str]:
        # botocore would look into the folders of 400 services, just to check the name of one.
        return _EveryName()


@functools.cache
def _models(data_path: str | None) -> _Models:
    paths = botocore.loaders.create_loader(data_path).search_paths
    return _Models(paths, _PlainJson(), include_default_search_paths=False)


def new_session(profile: str | None) -> Any:
    """Settings are read anew, but the service models, which are most of a client's cost, only once."""
    session = botocore.session.Session(profile=profile)
    session.register_component("data_loader", _models(os.environ.get("AWS_DATA_PATH")))
    return session
