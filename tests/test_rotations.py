import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from daer_core.tasks.viewpoint import rotations
from daer_core.tasks.viewpoint.model import compute_percentile

poses = st.tuples(*[st.integers(0, 359)] * 3)


def to_rotation_matrix(pose):
    azimuth, elevation, tilt = pose
    return Rotation.from_euler("XYZ", [-tilt, -elevation, -azimuth], degrees=True).as_matrix()


@given(poses, poses)
def test_distances_agree_with_rotation_matrices(first, second):
    relative_rotation = to_rotation_matrix(first).T @ to_rotation_matrix(second)
    first_pose, second_pose = torch.tensor(first), torch.tensor(second)
    angle = rotations.compute_geodesic(first_pose, second_pose)
    assert angle == pytest.approx(
        np.degrees(Rotation.from_matrix(relative_rotation).magnitude()), abs=1e-3
    )
    frobenius = np.linalg.norm(np.eye(3) - relative_rotation)
    assert rotations.to_larochelle_distance(angle) == pytest.approx(
        100 * frobenius / 8**0.5, abs=1e-3
    )
    row, other = (rotations.to_quaternions(p)[None] for p in (first_pose, second_pose))
    table = rotations.compute_half_angle_table(row, other.T)
    assert 2 * table.rad2deg().item() == pytest.approx(angle.item(), abs=0.1)
    mirrored = rotations.compute_geodesic(
        rotations.mirror_poses(first_pose), rotations.mirror_poses(second_pose)
    )
    assert mirrored == pytest.approx(angle.item(), abs=1e-3)


@pytest.mark.parametrize("centre", [0, 2, 180, 357])
def test_the_percentile_agrees_with_sampling_on_the_circle(centre):
    rng = np.random.default_rng(centre)
    probabilities = np.exp(4 * np.cos(np.radians(np.arange(360) - centre))) * rng.random(360)
    probabilities /= probabilities.sum()
    samples = rng.choice(360, 200_000, p=probabilities) + rng.uniform(-0.5, 0.5, 200_000)
    mean = np.degrees(np.angle(np.exp(1j * np.radians(samples)).mean()))
    expected = np.quantile(np.abs((samples - mean + 180) % 360 - 180), 0.8)
    assert compute_percentile(torch.tensor(probabilities[None]).float()).item() == pytest.approx(
        expected, abs=0.5
    )


def test_equal_poses_are_exactly_zero_apart_in_a_table():
    poses = torch.randint(360, (2000, 1, 3), generator=torch.Generator().manual_seed(0))
    quaternions = rotations.to_quaternions(poses)
    assert not rotations.compute_half_angle_table(quaternions, quaternions.mT).any()
