"""What to tell someone whose folder holds data of a kind that no format reads."""

import re
from collections.abc import Sequence

_COMPRESSED = r"(\.(gz|bz2|xz|zst|zstd))?"
_CONVERT = "Convert them to Parquet or JSON Lines"
# The first that fits is named: JSON comes last, since it often just describes the others.
_KINDS = (
    (
        rf"\.tfrec(ords?)?(-\d+-of-\d+)?{_COMPRESSED}",
        "TFRecord",
        f"{_CONVERT}, or write tars with ShardWriter.",
    ),
    (r"\.(h5|hdf5|lance|orc|avro|mdb)", None, f"{_CONVERT}, or write tars with ShardWriter."),
    (r"\.zip", "zip", "Unpack them, and make shards of the files with `shardscope pack`."),
    (
        r"(?<!\.csv)(?<!\.tsv)\.(gz|bz2|xz|zst|zstd)",
        None,
        'If they hold JSON Lines or tars, match them with a glob and pass format="jsonl" or format="tar".',
    ),
    (
        r"\.(jpe?g|png|webp|wav|flac|mp3|mp4)",
        None,
        'Pass format="files", or make shards with `shardscope pack`.',
    ),
    (rf"\.[ct]sv{_COMPRESSED}", "CSV", f"{_CONVERT}."),
    (
        r"\.json",
        "JSON",
        'If they have a sample on each line, match them with a glob and pass format="jsonl". If each is one '
        "sample, use `shardscope pack`. If each is an array, write it as JSON Lines.",
    ),
)


def explain(names: Sequence[str]) -> str | None:
    """What the files are and what to do, if their kind is known."""
    for suffix, kind, advice in _KINDS:
        ending = re.compile(suffix + "$", re.IGNORECASE)
        if found := next(filter(None, map(ending.search, names)), None):
            return f"{kind or found[0]} files such as {found.string!r}, which are not shards. {advice}"
    return None
