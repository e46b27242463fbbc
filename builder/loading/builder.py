"""Published loading scripts subclass `ShardBuilder` from this module."""

from ..hf.builder import ShardBuilder

__all__ = ["ShardBuilder"]
