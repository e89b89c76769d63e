"""One file a framework: all that knows how it treats a loader. None imports its framework unasked."""
