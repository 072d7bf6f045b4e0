"""Tasks made of turned images, described by shared principal components."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage

import cl_theory as cl


def rotated_tasks(
    images: "cl.data.Images", angles: Sequence[float], components: int
) -> list[cl.tasks.Dataset]:
    """One task an angle, with a constant column and the squared loss on one-hot labels.

    The components are fitted on the training images at all the angles, without their labels. Turning
    and projecting are both linear, so each angle is one small matrix, and no turned image is stored.

    Args:
        images: Square images of ten classes, as from `cl.data.load`.
        angles: In degrees.
        components: The number of principal components to keep.

    Returns:
        A `Dataset` for each angle, with `components` + 1 features.

    Example:
        >>> import numpy as np
        >>> x, y = np.random.default_rng(0).random((10, 4, 4, 1)), np.arange(10)
        >>> [task.x.shape for task in cl.experiments.rotated_tasks(cl.data.Images(x, y, x, y), [0, 45], 3)]
        [(10, 4), (10, 4)]
    """
    side = images.x_train.shape[1]
    train, test = (x.reshape(len(x), -1) for x in (images.x_train, images.x_test))
    pixels = np.eye(side * side).reshape(-1, side, side)
    turns = [
        ndimage.rotate(pixels, angle, axes=(1, 2), reshape=False, order=1).reshape(len(pixels), -1)
        for angle in angles
    ]
    second_moment = (train.T @ train).astype(np.float64) / len(train)
    mean = train.mean(axis=0, dtype=np.float64) @ np.mean(turns, axis=0)
    covariance = sum(turn.T @ second_moment @ turn for turn in turns) / len(turns) - np.outer(mean, mean)
    basis = np.linalg.eigh(covariance)[1][:, ::-1][:, :components]

    def features(x: np.ndarray, turn: np.ndarray) -> np.ndarray:
        projected = x @ (turn @ basis).astype(x.dtype) - (mean @ basis).astype(x.dtype)
        return np.column_stack([projected, np.ones(len(x), x.dtype)])

    return [
        cl.tasks.Dataset(
            features(train, turn),
            images.y_train,
            features(test, turn),
            images.y_test,
            loss="squared",
            classes=10,
        )
        for turn in turns
    ]
