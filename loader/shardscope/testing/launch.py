"""The script that the store's process runs."""

import sys
import types
from pathlib import Path

if __name__ == "__main__":
    # Stand in for shardscope/__init__.py, so that the store starts fast and needs only the standard library.
    package = types.ModuleType("shardscope")
    package.__path__ = [str(Path(__file__).parents[1])]
    sys.modules["shardscope"] = package
    sys.path.append(sys.argv[2])  # the folder of shardscope_telemetry, which shardscope.errors imports

    from shardscope.testing.server.main import main

    main(sys.argv[1])
