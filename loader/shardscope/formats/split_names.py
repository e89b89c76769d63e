"""The words by which people name a dataset's splits."""

_SPELLINGS = {
    "train": ("train", "training"),
    "validation": ("val", "valid", "validation", "validate"),
    "dev": ("dev",),
    "test": ("test", "testing", "devtest"),
    "eval": ("eval", "evaluation"),
    "holdout": ("holdout", "heldout"),
}
SPLIT_OF = {
    word + ending: split
    for split, words in _SPELLINGS.items()
    for word in words
    for ending in ("", "set", "data", "split")
}
