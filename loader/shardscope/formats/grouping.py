"""Which loose files make which sample, and with which label: the same for reading them and for packing."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from shardscope.errors import ConfigurationError, NotFoundError
from shardscope.formats.keyed import is_key
from shardscope.formats.split_names import SPLIT_OF
from shardscope.plan.manifest import MANIFEST_NAME

_CLUTTER = ("__MACOSX", "__pycache__", "Thumbs.db", "desktop.ini", MANIFEST_NAME)
# Readers skip a top folder named like `__meta__`, so the keys of such a folder start with this.
_ESCAPE = "_/"


@dataclass
class Grouping:
    samples: dict[str, dict[str, str]] = field(default_factory=dict)  # files' names, by key and by field
    classes: list[str] = field(default_factory=list)
    labels: dict[str, int] = field(default_factory=dict)  # by key: a position in `classes`
    splits: list[str] = field(default_factory=list)  # top folders such as train and val
    left_out: dict[str, str] = field(default_factory=dict)  # each file's reason


def grouped(
    folder: str, listed: Iterable[str], labels: bool | None = None, first_dot: bool = False
) -> Grouping:
    """`listed` are names relative to `folder`, which is for messages."""
    names = [name for name in listed if not is_clutter(name)]
    found, stems, class_of = Grouping(splits=_split_folders(names)), dict[str, str](), dict[str, str]()
    depth = 1 if found.splits else 0  # of the class folders
    if labels and not any(name.count("/") > depth for name in names):  # then the top folders must be meant
        found.splits, depth = [], 0
    if labels is None:  # a README beside the class folders does not make the dataset a flat one
        loose = sum(name.count("/") <= depth for name in names)
        labels = loose < len(names) - loose and not any(name.lower().endswith(".cls") for name in names)

    plain_stems = {stem for stem, _ in map(_split, names)}
    for name in names:
        stem, extension = _split(name, first_dot=True)
        if not first_dot and stem not in plain_stems:  # beside 1.jpg, 1.seg.png is a field of the same sample
            stem, extension = _split(name)
        key, folders = _key_of(stem), name.split("/")[:-1]
        has_class = len(folders) > depth and (not depth or folders[0] in found.splits)
        if reason := _reason_to_leave_out(key, extension, labels and not has_class):
            found.left_out[name] = reason
            continue
        if labels:
            class_of[key] = folders[depth]
        sample = found.samples.setdefault(key, {})
        if stems.setdefault(key, stem) != stem or extension in sample or (labels and extension == "cls"):
            raise ConfigurationError(
                f"{name!r} would be the field {extension!r} of the sample {key!r}, which clashes with "
                "another file or with its label. Rename it."
            )
        sample[extension] = name
    if not found.samples:
        raise NotFoundError(
            f"{folder} holds no files to pack or read. Each needs an extension, and with labels a "
            "class folder."
        )
    found.classes = sorted(set(class_of.values()))
    numbers = {name: number for number, name in enumerate(found.classes)}
    found.labels = {key: numbers[name] for key, name in class_of.items()}
    return found


def is_clutter(name: str) -> bool:
    """Whether the file, or a folder above it, is hidden or is left by a tool."""
    return any(part[:1] in ("", ".") or part in _CLUTTER for part in name.split("/"))


def key_and_field(name: str) -> tuple[str, str]:
    """Of a file that is a sample by itself."""
    stem, extension = _split(name)
    return _key_of(stem), extension


def _key_of(stem: str) -> str:
    parent, slash, base = stem.rpartition("/")
    key = parent + slash + base.replace(".", "_")
    return _ESCAPE + key if parent and not is_key(key) else key


def _split_folders(names: list[str]) -> list[str]:
    """The top folders that are splits. Beside bus/ and car/, train/ is a class."""
    counts = Counter(name.partition("/")[0] for name in names if "/" in name)
    splits = [
        folder for folder in counts if folder.lower().strip("0123456789_- ").replace("_", "") in SPLIT_OF
    ]
    hold_most = len(splits) > 1 and 2 * sum(counts[folder] for folder in splits) > counts.total()
    return sorted(splits) if hold_most or len(splits) == len(counts) else []


def _reason_to_leave_out(key: str, extension: str, lacks_class: bool) -> str | None:
    if not extension:
        return "with no extension"
    if lacks_class:
        return "outside the class folders"
    return None if is_key(key) else "named like __meta__, which WebDataset keeps for metadata"


def _split(name: str, first_dot: bool = False) -> tuple[str, str]:
    folder, slash, base = name.rpartition("/")
    words = base.split(".")
    cut = 1 if first_dot else max(len(words) - (2 if words[-1].lower() == "gz" else 1), 1)
    return folder + slash + ".".join(words[:cut]), ".".join(words[cut:]).lower()
