"""Cameras and keypoints: arrays in, arrays out."""
