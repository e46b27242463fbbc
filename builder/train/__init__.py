"""Feeding a training loop: the order of rows, worker processes, and batches."""
