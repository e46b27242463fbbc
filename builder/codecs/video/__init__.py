"""Frames from videos, on PyAV."""
