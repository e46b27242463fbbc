"""Crops of one view: the draws, the warp, and how each role moves with the image."""
