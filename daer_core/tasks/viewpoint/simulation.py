"""Simulated vehicles and a simulated crowd, as PASCAL3D+ tables and MTurk results.

Axes: x forward, y to the vehicle's left, z up. Front and back look nearly alike, so that a
model needs the click to tell them apart.
"""

import json
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from daer_core.data.dataset import STUDY, TRAIN
from daer_core.data.photos import Box, encode_jpeg
from daer_core.formats.writers import format_csv
from daer_core.params import DemoParams
from daer_core.tasks.viewpoint.dataset import COLUMNS, TABLES
from daer_core.tasks.viewpoint.keypoints import KEYPOINTS, MIRRORED, OBJECT_IDS, OBJECTS, REVERSED

Points = NDArray[np.float64]
PHOTO_SIZE = (160, 120)

# Each block is (back, front, half width, bottom, top).
_BLOCKS: dict[str, list[tuple[float, ...]]] = {
    "bus": [(-1, 1, 0.34, 0.12, 0.85)],
    "car": [(-1, 1, 0.42, 0.12, 0.42), (-0.5, 0.45, 0.38, 0.42, 0.72)],
    "motorbike": [(-0.6, 0.6, 0.1, 0.3, 0.62), (0.45, 0.55, 0.34, 0.8, 0.88)],
}
_AXLE = {"bus": (0.6, 0.35, 0.17), "car": (0.6, 0.43, 0.2), "motorbike": (0.7, 0.11, 0.3)}
# By a word of the keypoint's name: x, the half width, and z. Other words set the signs.
_LANDMARKS = {
    "lower": (1, 0.34, 0.12),
    "windshield": (0.45, 0.38, 0.72),
    "rearwindow": (-0.5, 0.38, 0.72),
    "upper": (1, 0.34, 0.85),
    "light": (1, 0.33, 0.34),
    "trunk": (1, 0.4, 0.42),
    "seat": (0.35, 0, 0.62),
    "handle": (0.5, 0.34, 0.84),
    "head": (0.5, 0, 0.88),
    "headlight": (0.6, 0, 0.55),
}

_KEYPOINTS_PER_VEHICLE = 3


@dataclass(frozen=True)
class Drawing:
    photo: Image.Image
    box: Box
    pose: tuple[int, int, int]
    # Every keypoint of the vehicle by kind, and the kinds that face the camera.
    points: dict[int, Points]
    visible: list[int]


def draw_vehicle(vehicle: str, random: np.random.Generator) -> Drawing:
    """Draw `vehicle` in a `random` pose."""
    pose = int(random.integers(360)), int(random.integers(2, 25)), int(random.integers(-4, 5))
    azimuth, elevation, tilt = np.radians(pose)
    toward = np.append(
        np.cos(elevation) * np.array([np.cos(azimuth), -np.sin(azimuth)]), np.sin(elevation)
    )
    right = np.array([np.sin(azimuth), np.cos(azimuth), 0])
    roll = np.array([[np.cos(tilt), -np.sin(tilt)], [np.sin(tilt), np.cos(tilt)]])
    camera = random.uniform(38, 52) * roll @ np.stack([right, -np.cross(toward, right)])
    centre = np.array(PHOTO_SIZE) / 2 + random.uniform(-8, 8, 2)

    def project(points: Points) -> Points:
        shifted = points - [0, 0, 0.45]
        on_photo: Points = centre + shifted @ camera.T / (1 - shifted @ toward / 7)[..., None]
        return on_photo

    photo = Image.new("RGB", PHOTO_SIZE, tuple(int(v) for v in random.integers(190, 225, 3)))
    canvas, paint = ImageDraw.Draw(photo), random.uniform(60, 150, 3)
    surfaces = _list_visible_faces(vehicle, toward)
    for corners, shade in surfaces:
        colour = tuple(int(v) for v in np.clip(paint * shade, 0, 255))
        canvas.polygon(project(corners).flatten().tolist(), colour)

    landmarks = {
        kind: _locate_keypoint(*keypoint)
        for kind, keypoint in enumerate(KEYPOINTS)
        if keypoint[0] == vehicle
    }
    outline = project(
        np.concatenate([*(corners for corners, _ in surfaces), [*landmarks.values()]])
    )
    (left, top), (far_right, bottom) = np.floor(outline.min(0)), np.ceil(outline.max(0))
    box = max(int(left), 0), max(int(top), 0), int(far_right), int(bottom)
    visible = [
        kind
        for kind, (x, y, _) in landmarks.items()
        if y * toward[1] >= 0 or (x * toward[0] > 0.4 and "wheel" not in KEYPOINTS[kind][1])
    ]
    return Drawing(photo, box, pose, {kind: project(at) for kind, at in landmarks.items()}, visible)


def _locate_keypoint(vehicle: str, name: str) -> Points:
    words = name.split("_")
    x, y, z = next((at for word, at in _LANDMARKS.items() if word in words), _AXLE[vehicle])
    return np.array([-x if "back" in words else x, -y if "right" in words else y, z], float)


def _list_visible_faces(vehicle: str, toward: Points) -> list[tuple[Points, float]]:
    """The faces that can be seen, with their shades, in the order to paint them."""
    near = 1 if toward[1] > 0 else -1
    axle, track, radius = _AXLE[vehicle]
    turn = np.linspace(0, 2 * np.pi, 14)
    rim = radius * np.column_stack([np.cos(turn), 0 * turn, 1 + np.sin(turn)])

    def list_wheels(side: int) -> list[tuple[Points, float]]:
        return [(rim + np.array([x, side * track, 0]), 0.2) for x in (-axle, axle)]

    faces = list_wheels(-near)
    for back, front, half, bottom, top in _BLOCKS[vehicle]:
        x, y = front if toward[0] > 0 else back, near * half
        side = [(back, y, bottom), (front, y, bottom), (front, y, top), (back, y, top)]
        end = [(x, -half, bottom), (x, half, bottom), (x, half, top), (x, -half, top)]
        roof = [(back, -half, top), (front, -half, top), (front, half, top), (back, half, top)]
        faces += [(np.array(roof), 1.5), (np.array(side), 1.0)]
        faces.append((np.array(end), 0.62 if toward[0] > 0 else 0.55))
    return faces + list_wheels(near)


def simulate_vehicles(params: DemoParams) -> dict[str, bytes | str]:
    """Return the files of a simulated data set and crowd of the size `params`, by path."""
    files: dict[str, bytes | str] = {}
    assignments: list[dict[str, object]] = []
    for split_index, (split, count) in enumerate(
        {TRAIN: params.training_photos, STUDY: params.study_photos}.items()
    ):
        random, rows = np.random.default_rng([params.seed, split_index]), []
        for number in range(count):
            vehicle = OBJECTS[number % len(OBJECTS)]
            drawing = draw_vehicle(vehicle, random)
            path = f"Images/{vehicle}_pascal/{split}_{number:06}.jpg"
            files[f"pascal3d/{path}"] = encode_jpeg(drawing.photo)
            for kind in sorted(random.permutation(drawing.visible)[:_KEYPOINTS_PER_VEHICLE]):
                point, pose = drawing.points[kind].round(6), np.mod(drawing.pose, 360)
                rows.append([path, *drawing.box, *point, kind, OBJECT_IDS[vehicle], *pose])
                if split == STUDY:
                    clicks = [
                        _simulate_click(drawing, kind, random)
                        for _ in range(1 + (random.random() < 0.1))
                    ]
                    assignments.append(_format_assignment(len(assignments), path, kind, clicks))
        files[f"pascal3d/{TABLES[split]}"] = format_csv(pd.DataFrame(rows, columns=COLUMNS))
    return files | {"clicks/simulated_crowd.csv": format_csv(pd.DataFrame(assignments))}


def _simulate_click(drawing: Drawing, kind: int, random: np.random.Generator) -> Points:
    """Most clicks are close; some are on an opposite keypoint, and some anywhere."""
    corner, far = np.array(drawing.box[:2]), np.array(drawing.box[2:])
    uniform_draw = random.random()
    if uniform_draw < 0.08:
        return random.uniform(corner, far)
    target_kind = (
        MIRRORED[kind] if uniform_draw < 0.14 else REVERSED[kind] if uniform_draw < 0.22 else kind
    )
    spread = random.choice([0.015, 0.05]) * (far - corner)
    click: Points = np.clip(random.normal(drawing.points[target_kind], spread), corner, far)
    return click


def _format_assignment(
    number: int, path: str, kind: int, clicks: list[Points]
) -> dict[str, object]:
    vehicle, name = KEYPOINTS[kind]
    points = [{"label": name, "x": round(x), "y": round(y)} for x, y in clicks]
    return {
        "AssignmentId": f"SIMULATED{number:08}",
        "AssignmentStatus": "Submitted",
        "Input.image_url": f"kp-vp/{path}",
        "Input.object": name,
        "Input.object_name": vehicle,
        "Answer.annotatedResult.inputImageProperties.height": PHOTO_SIZE[1],
        "Answer.annotatedResult.inputImageProperties.width": PHOTO_SIZE[0],
        "Answer.annotatedResult.keypoints": json.dumps(points),
    }
