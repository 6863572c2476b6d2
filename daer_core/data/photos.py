"""Photos as a browser displays them: oriented, in RGB, and cropped to a model's input."""

import hashlib
import io
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, TiffImagePlugin, TiffTags, UnidentifiedImageError

from daer_core.errors import DaerError

MAX_PIXELS = 120_000_000
Box = tuple[int, int, int, int]
WHOLE_PHOTO: Box = (-1, -1, -1, -1)
BOX_COLUMNS = ["left", "top", "right", "bottom"]

_FORMATS = ("JPEG", "PNG", "GIF", "BMP", "WEBP", "TIFF", "AVIF")
# Their range is not defined, and Pillow's conversion would clip them to black or white.
_UNSUPPORTED_MODES = {"F": "32-bit floating point", "I": "signed or 32-bit integer"}
# Chromium ignores a WebP file's orientation. Pillow applies a TIFF file's by itself.
_FORMATS_WITH_ORIENTATION = {"JPEG", "MPO", "PNG", "AVIF"}
_TRANSPOSITIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_AXIS_SWAPPING_ORIENTATIONS = {5, 6, 7, 8}

# MAX_PIXELS is enforced with a message of our own.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


@contextmanager
def _open_image(path: Path, digest: str | None = None) -> Iterator[Image.Image]:
    size_error = DaerError(f"{path}: the photo has more than {MAX_PIXELS:,} pixels")
    try:
        content = io.BytesIO(path.read_bytes()) if digest else None
        if content and hashlib.sha256(content.getbuffer()).hexdigest() != digest:
            raise DaerError(f"{path}: the photo changed during the run; run again")
        with Image.open(content or path, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise size_error
            if pixel_format := _UNSUPPORTED_MODES.get(image.mode):
                raise DaerError(
                    f"{path}: the photo's pixel format is {pixel_format} (mode {image.mode}); "
                    "save it with 8 or 16 unsigned bits per channel"
                )
            yield image
    except DaerError:
        raise
    except Image.DecompressionBombError:
        raise size_error from None
    except FileNotFoundError:
        raise DaerError(f"{path}: the photo is missing") from None
    except UnidentifiedImageError:
        raise DaerError(f"{path}: the photo cannot be read: it is not an image") from None
    except Exception as error:  # Pillow's decoders raise many types on damaged files
        raise DaerError(f"{path}: the photo cannot be read: {error}") from None


def _read_orientation(image: Image.Image) -> int:
    """The EXIF orientation that Chromium applies. Call it before the pixels are decoded.

    `Image.getexif` also accepts XMP, a PNG chunk after the pixels and a tag of the wrong type.
    """
    exif = image.info.get("exif")
    if image.format not in _FORMATS_WITH_ORIENTATION or not isinstance(exif, bytes):
        return 1
    stream = io.BytesIO(exif.removeprefix(b"Exif\0\0"))
    with suppress(SyntaxError, struct.error):
        tags = TiffImagePlugin.ImageFileDirectory_v2(stream.read(8))
        stream.seek(tags.next)
        tags.load(stream)
        if tags.tagtype.get(ExifTags.Base.Orientation) == TiffTags.SHORT:
            return int(tags[ExifTags.Base.Orientation])
    return 1


def read_photo_size(path: Path) -> tuple[int, int]:
    """Width and height as displayed, without decoding the pixels."""
    with _open_image(path) as image:
        swaps_axes = _read_orientation(image) in _AXIS_SWAPPING_ORIENTATIONS
        return (image.height, image.width) if swaps_axes else image.size


def open_photo(path: Path, digest: str | None = None) -> Image.Image:
    """With a `digest`, the photo must still have the content that it was listed with."""
    with _open_image(path, digest) as image:
        transposition = _TRANSPOSITIONS.get(_read_orientation(image))
        upright = image if transposition is None else image.transpose(transposition)
        if upright.mode.startswith("I;16"):
            # Pillow's conversion clips at 255, which would leave a white photo.
            upright = Image.fromarray((np.asarray(upright) >> 8).astype(np.uint8))
        return upright.convert("RGB")


def crop_photo(photo: Image.Image, box: Box, size: int) -> NDArray[np.uint8]:
    """Resize a box, or the middle square of the whole photo, to `size` pixels a side.

    As in Click-Here, a box loses its aspect ratio and its last row and column.
    """
    if box == WHOLE_PHOTO:
        side = min(photo.size)
        left, top = (photo.width - side) / 2, (photo.height - side) / 2
        square = (left, top, left + side, top + side)
        return np.asarray(photo.resize((size, size), Image.Resampling.BICUBIC, square))
    return np.asarray(photo.crop(box).resize((size, size), Image.Resampling.LANCZOS))


def encode_jpeg(photo: Image.Image, quality: int = 90) -> bytes:
    content = io.BytesIO()
    photo.save(content, "JPEG", quality=quality)
    return content.getvalue()
