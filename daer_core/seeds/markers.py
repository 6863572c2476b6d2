"""The roles that a seed can have in a panel, and the marker for each."""

from dataclasses import dataclass
from enum import StrEnum

from PIL import ImageDraw


class SeedRole(StrEnum):
    """Markers are drawn in this order, so that a later one is never hidden."""

    GOLD = "gold"
    UNUSED = "not used"
    GIVEN = "given"
    USED = "used"
    EXPERT = "expert's"


@dataclass(frozen=True)
class Marker:
    """A regular polygon, with its `radius` in pixels and its matplotlib `symbol`."""

    colour: str
    side_count: int
    rotation: int
    radius: int
    symbol: str


# Shapes differ as well as colours. The colours are in neither viridis nor most photos.
_DIAMOND = Marker("#ff3df2", 4, 45, 11, "D")
MARKERS = {
    SeedRole.GOLD: Marker("#ffffff", 32, 0, 11, "o"),
    SeedRole.UNUSED: Marker("#b4b4b4", 3, 0, 9, "^"),
    SeedRole.GIVEN: _DIAMOND,
    SeedRole.USED: _DIAMOND,
    SeedRole.EXPERT: Marker("#00e5ff", 4, 0, 9, "s"),
}
# With a white outline around a black one, one of the two contrasts with any background.
_OUTLINES = (("white", 7), ("black", 3.5))
MAX_MARKER_RADIUS = max(marker.radius for marker in MARKERS.values()) + int(_OUTLINES[0][1])


def draw_marker(canvas: ImageDraw.ImageDraw, centre: tuple[float, float], role: SeedRole) -> None:
    """Draw the marker of `role` on `canvas`, at `centre` in its pixels."""
    marker = MARKERS[role]
    for colour, extra_radius in (*_OUTLINES, (marker.colour, 0)):
        circle = (centre, marker.radius + extra_radius)
        canvas.regular_polygon(circle, marker.side_count, marker.rotation, colour)
