from tests.pipeline.conftest import logged

__all__ = ["logged"]
