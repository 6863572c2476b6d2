"""Click-Here's vehicles and their 34 keypoint classes, and its grid of clicks."""

import pandas as pd

from daer_core.formats.answers import Answers
from daer_core.formats.tables import normalize_name, normalize_names
from daer_core.seeds.grid import Grid

# Click-Here's resolution of a click within the object's box.
GRID = Grid(46)
# The columns of a plain table of clicks.
CLICK_COLUMNS = ("photo", "object", "keypoint", "x", "y")
OBJECT_IDS = {"bus": 4, "car": 5, "motorbike": 8}
OBJECTS = list(OBJECT_IDS)

_NAMES = {
    "bus": """body_back_left_lower body_back_left_upper body_back_right_lower body_back_right_upper
        body_front_left_upper body_front_right_upper body_front_left_lower body_front_right_lower
        left_back_wheel left_front_wheel right_back_wheel right_front_wheel""",
    "car": """left_front_wheel left_back_wheel right_front_wheel right_back_wheel
        upper_left_windshield upper_right_windshield upper_left_rearwindow upper_right_rearwindow
        left_front_light right_front_light left_back_trunk right_back_trunk""",
    "motorbike": """back_seat front_seat head_center headlight_center
        left_back_wheel left_front_wheel left_handle_center
        right_back_wheel right_front_wheel right_handle_center""",
}
# A keypoint's position in this list is its class id, which daer calls its kind.
KEYPOINTS = [(vehicle, name) for vehicle, names in _NAMES.items() for name in names.split()]
KINDS = {keypoint: kind for kind, keypoint in enumerate(KEYPOINTS)}


def _map_opposites(one: str, other: str) -> list[int]:
    """Each kind's opposite number, or the kind itself where it has none."""
    opposite = {one: other, other: one}
    return [
        KINDS.get((vehicle, "_".join(opposite.get(word, word) for word in name.split("_"))), kind)
        for kind, (vehicle, name) in enumerate(KEYPOINTS)
    ]


MIRRORED = _map_opposites("left", "right")
REVERSED = _map_opposites("front", "back")
OBJECT_OF_KIND = [OBJECTS.index(vehicle) for vehicle, _ in KEYPOINTS]

# The authors' MTurk files say "bus(es)", "car(s)" and "motorbike(s)".
OBJECT_SPELLINGS = {
    vehicle + ending: vehicle for vehicle in OBJECTS for ending in ("", "s", "es")
} | {"motorcycle": "motorbike", "motorcycles": "motorbike"}
KIND_SPELLINGS = {
    f"{vehicle}/{normalize_name(name)}": kind for (vehicle, name), kind in KINDS.items()
}


def parse_keypoint_classes(given: Answers) -> "pd.Series[int]":
    """Return each row's keypoint class. Names repeat between vehicles, so both must be given."""
    vehicles = normalize_names(given.rows["object"]).map(OBJECT_SPELLINGS).astype("str")
    given.raise_for_invalid_rows(vehicles.isna(), "object", f"is not one of {', '.join(OBJECTS)}")
    kinds = (vehicles + "/" + normalize_names(given.rows["keypoint"])).map(KIND_SPELLINGS)
    given.raise_for_invalid_rows(kinds.isna(), "keypoint", "is not a keypoint of that object")
    return kinds.astype("int64")
