"""Rotations as matrices and as rotation vectors, whose direction is the axis and whose length is the angle."""

import numpy as np


def to_matrices(vectors: np.ndarray) -> np.ndarray:
    """From (n, 3) to (n, 3, 3), by Rodrigues' formula."""
    vectors = vectors.astype(float)
    angles = np.linalg.norm(vectors, axis=1)[:, None, None]
    cross = np.zeros((len(vectors), 3, 3))
    cross[:, (2, 0, 1), (1, 2, 0)] = vectors
    cross[:, (1, 2, 0), (2, 0, 1)] = -vectors
    # These are sin(a) / a and (1 - cos(a)) / a^2, in forms that hold at 0.
    first = np.sinc(angles / np.pi)
    second = np.sinc(angles / (2 * np.pi)) ** 2 / 2
    return np.asarray(np.eye(3) + first * cross + second * (cross @ cross))


def to_vectors(matrices: np.ndarray) -> np.ndarray:
    """From (n, 3, 3) to (n, 3). The way through a quaternion stays exact at angles near 0 and near pi."""
    trace = np.trace(matrices, axis1=1, axis2=2)
    transposed = matrices.transpose(0, 2, 1)
    # Each row of this symmetric matrix is a multiple of the quaternion (x, y, z, w).
    products = np.empty((len(matrices), 4, 4))
    products[:, :3, :3] = matrices + transposed + (1 - trace)[:, None, None] * np.eye(3)
    products[:, 3, :3] = products[:, :3, 3] = (matrices - transposed)[:, (2, 0, 1), (1, 2, 0)]
    products[:, 3, 3] = 1 + trace
    longest = products.diagonal(axis1=1, axis2=2).argmax(1)
    quaternions = products[np.arange(len(matrices)), longest]
    quaternions[quaternions[:, 3] < 0] *= -1
    lengths = np.linalg.norm(quaternions[:, :3], axis=1)
    angles = 2 * np.arctan2(lengths, quaternions[:, 3])
    return np.asarray(quaternions[:, :3] * (angles / np.where(lengths > 0, lengths, 1))[:, None])


def as_matrix(stored: np.ndarray) -> np.ndarray:
    """One rotation, given by 3 or by 9 numbers."""
    if stored.size == 3:
        return np.asarray(to_matrices(stored.reshape(1, 3))[0])
    return stored.reshape(3, 3)


def onto_z(direction: np.ndarray) -> np.ndarray:
    """The smallest rotation that turns a direction with a positive z onto the z axis."""
    x, y, z = (direction / np.linalg.norm(direction)).tolist()
    k = 1 / (1 + z)
    return np.array([[1 - k * x * x, -k * x * y, -x], [-k * x * y, 1 - k * y * y, -y], [x, y, z]])


def fault(matrix: np.ndarray) -> str | None:
    """Why a 3x3 matrix is no rotation, as the end of a sentence."""
    error = np.abs(matrix @ matrix.T - np.eye(3)).max()
    if error > 2e-3:
        return f"is no rotation: it scales or shears by {error:.3g}"
    if np.linalg.det(matrix) < 0:
        return "is no rotation: it mirrors"
    return None
