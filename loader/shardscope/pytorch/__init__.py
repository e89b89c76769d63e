"""The thin layer that users see: the dataset, the loader and `watch`."""
