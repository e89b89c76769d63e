"""`shardscope push`"""

from pathlib import Path
from typing import Annotated

import typer

from shardscope.cli import common


def push(
    file: Annotated[Path, typer.Argument(help="A .safetensors or .npz file.")],
    url: Annotated[str, typer.Argument(help="An s3://, gs:// or az:// prefix, or a folder.")],
    concurrency: Annotated[int, typer.Option(min=1, help="Requests under way at once.")] = 16,
    endpoint_url: common.EndpointUrl = None,
    requester_pays: common.RequesterPays = False,
    as_json: common.Json = False,
) -> None:
    """Store a file's arrays as a tree, sending only what the store lacks, and print its id."""
    from shardscope import objects
    from shardscope.objects import files

    tree = files.load(file)
    with common.byte_progress() as bar:
        task = bar.add_task("Hashing", total=None)
        object_id = objects.push(
            tree,
            url,
            concurrency=concurrency,
            progress=lambda done, total: bar.update(task, description="Pushing", completed=done, total=total),
            **common.store_options(endpoint_url, False, requester_pays),
        )
    size = sum(array.nbytes for array in tree.values())
    common.show({"id": object_id, "arrays": len(tree), "bytes": size}, [object_id], as_json)
