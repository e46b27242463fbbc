"""Tests of whether the cameras, keypoints, bodies and images of views agree."""
