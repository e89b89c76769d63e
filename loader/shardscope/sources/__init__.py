"""Finding a dataset in a store: listings, manifests, and its bytes."""
