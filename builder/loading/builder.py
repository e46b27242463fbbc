"""Published loading scripts subclass `ShardBuilder` from this module."""

from .dataset_builder import ShardBuilder

__all__ = ["ShardBuilder"]
