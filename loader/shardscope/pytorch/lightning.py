"""Where users find the callback for PyTorch Lightning. Importing this imports Lightning."""

from shardscope.integrations.lightning_callback import ShardscopeCallback

__all__ = ["ShardscopeCallback"]
