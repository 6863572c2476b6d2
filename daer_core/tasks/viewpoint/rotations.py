"""Distances between poses, each given as azimuth, elevation and tilt in degrees."""

import torch
from torch import Tensor


def to_quaternions(poses: Tensor) -> Tensor:
    """Unit quaternions of R = Rx(-tilt) Ry(-elevation) Rz(-azimuth), Click-Here's convention."""
    # With the angles first, each operation below runs along contiguous rows.
    half = poses.movedim(-1, 0).contiguous() * (torch.pi / -360)
    (cz, cy, cx), (sz, sy, sx) = half.cos(), half.sin()
    cc, ss, sc, cs = cx * cy, sx * sy, sx * cy, cx * sy
    components = [cc * cz - ss * sz, sc * cz + cs * sz, cs * cz - sc * sz, cc * sz + ss * cz]
    return torch.stack(components).movedim(0, -1)


def compute_geodesic(first: Tensor, second: Tensor) -> Tensor:
    """The angle in degrees of the rotation that takes one pose to the other.

    >>> round(float(compute_geodesic(torch.tensor([10, 20, 5]), torch.tensor([40, 10, 350]))), 3)
    38.086
    """
    one, other = to_quaternions(first), to_quaternions(second)
    apart = torch.linalg.vector_norm(one - other, dim=-1)
    together = torch.linalg.vector_norm(one + other, dim=-1)
    # Unlike an arc cosine, this stays exact near zero.
    return torch.rad2deg(4 * torch.atan2(apart.minimum(together), apart.maximum(together)))


def compute_half_angle_table(rows: Tensor, columns: Tensor) -> Tensor:
    """Half the geodesic in radians between quaternions [..., n, 4] and [..., 4, m].

    It is accurate to about 0.1 degrees.
    """
    # The factor outweighs rounding, so that equal poses are exactly 0 apart.
    return products_to_half_angles((rows * (1 + 5e-7)) @ columns)


def products_to_half_angles(products: Tensor) -> Tensor:
    """Turn dot products of unit quaternions into half their geodesic in radians, in place."""
    return products.abs_().clamp_(max=1).acos_()


def to_larochelle_distance(angles: Tensor) -> Tensor:
    """The Frobenius norm of I - R1' R2 for a geodesic angle, scaled to run from 0 to 100."""
    return 100 * torch.sin(torch.deg2rad(angles) / 2)


def mirror_poses(poses: Tensor) -> Tensor:
    return poses * poses.new_tensor([-1, 1, -1]) % 360
