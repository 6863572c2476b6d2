"""Photos are read as a browser displays them, and found under the names that tools give them."""

import base64
import io
import struct

import numpy as np
import pytest
from PIL import ExifTags, Image, PngImagePlugin
from playwright.sync_api import sync_playwright

from daer_core.data.photos import open_photo, read_photo_size
from daer_core.errors import DaerError
from daer_core.requery.photo_directories import PhotoDirectories, PhotoDirectory, PhotoNotFoundError
from tests.workspaces import require_program

QUADRANTS = np.array([[[255, 0, 0], [0, 255, 0]], [[0, 0, 255], [0, 0, 0]]], np.uint8)
PIXELS = QUADRANTS.repeat(16, 0).repeat(32, 1)
XMP = '<x:xmpmeta><rdf:Description tiff:Orientation="6"/></x:xmpmeta>'
READ_PIXELS = """async source => {
    const image = Object.assign(new Image(), {src: source});
    await image.decode();
    const [width, height] = [image.naturalWidth, image.naturalHeight];
    const context = new OffscreenCanvas(width, height).getContext("2d");
    context.drawImage(image, 0, 0);
    const read = x => [...context.getImageData(x, 4, 1, 1).data].slice(0, 3);
    return [[width, height], [...read(4), ...read(width - 4)]];
}"""


def encode(format_name, orientation=None, **options):
    if orientation:
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        options["exif"] = exif.tobytes()
    Image.fromarray(PIXELS).save(content := io.BytesIO(), format_name, **options)
    return content.getvalue()


def build_exif(*entries):
    """Each entry is a tag, its type, and four bytes of value."""
    table = b"".join(struct.pack(">HHI4s", tag, kind, 1, value) for tag, kind, value in entries)
    return b"Exif\0\0MM\0*" + struct.pack(">IH", 8, len(entries)) + table + bytes(4)


def build_unusual_photos():
    png_text = PngImagePlugin.PngInfo()
    png_text.add_itxt("XML:com.adobe.xmp", XMP)
    png = encode("PNG", 6)
    start, end = png.index(b"eXIf") - 4, png.index(b"IDAT") - 4
    orientation = (ExifTags.Base.Orientation, 3, b"\0\6")
    negative_resolution = (ExifTags.Base.XResolution, 9, b"\xff\xff\xff\xfe")
    return {
        "xmp.jpg": encode("JPEG", xmp=XMP.encode()),
        "xmp.png": encode("PNG", pnginfo=png_text),
        "exif after the pixels.png": png[:start] + png[end:-12] + png[start:end] + png[-12:],
        "long orientation.jpg": encode("JPEG", exif=build_exif((orientation[0], 4, b"\0\0\0\6"))),
        "bad number.jpg": encode("JPEG", exif=build_exif(orientation, negative_resolution)),
        "bad header.jpg": encode("JPEG", exif=b"Exif\0\0not a header"),
    }


def test_orientation_agrees_with_chromium(tmp_path):
    photos = build_unusual_photos() | {
        f"{orientation}.{format_name}": encode(format_name, orientation)
        for format_name in ("JPEG", "PNG", "WEBP", "AVIF")
        for orientation in range(1, 9)
    }
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=require_program("chromium")).new_page()
        for name, content in photos.items():
            source = "data:image/png;base64," + base64.b64encode(content).decode()
            size, colors = page.evaluate(READ_PIXELS, source)
            (tmp_path / name).write_bytes(content)
            photo = open_photo(tmp_path / name)
            assert read_photo_size(tmp_path / name) == photo.size == tuple(size), name
            corners = [*photo.getpixel((4, 4)), *photo.getpixel((photo.width - 4, 4))]
            assert corners == pytest.approx(colors, abs=30), name


@pytest.mark.parametrize("compression", ["raw", "tiff_lzw"])
def test_a_tiff_file_is_rotated_once(tmp_path, compression):
    """Chromium does not display TIFF. By its specification, 6 is a quarter turn clockwise."""
    (tmp_path / "a.tif").write_bytes(encode("TIFF", 6, compression=compression))
    assert read_photo_size(tmp_path / "a.tif") == (32, 64)
    assert np.array_equal(open_photo(tmp_path / "a.tif"), np.rot90(PIXELS, -1))


@pytest.mark.parametrize("read", [read_photo_size, open_photo])
@pytest.mark.parametrize(("mode", "message"), [("F", "floating point"), ("I", "32-bit integer")])
def test_a_pixel_format_without_a_range_is_refused(tmp_path, read, mode, message):
    Image.new(mode, (4, 4), 1).save(tmp_path / "a.tif")
    with pytest.raises(DaerError, match=f"a.tif: the photo's pixel format is .*{message}"):
        read(tmp_path / "a.tif")


@pytest.mark.parametrize("format_name", ["JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP"])
def test_a_truncated_photo_is_refused_by_name(tmp_path, format_name):
    content = encode(format_name)
    (tmp_path / "cut").write_bytes(content[: len(content) * 2 // 3])
    with pytest.raises(DaerError, match="cut: the photo cannot be read"):
        open_photo(tmp_path / "cut")


def create_photos(root, *names, url="https://example.org/"):
    for name in names:
        (root / name).write_text(name)
    return PhotoDirectories([PhotoDirectory("photos", root, url)], [])


@pytest.mark.parametrize(
    ("name", "uploaded_name"),
    [
        ("crème.jpg", "cr%C3%A8me.jpg"),
        ("cre\u0300me.jpg", "cr%C3%A8me.jpg"),
        ("My Car (2).avif", "My_Car_2.avif"),
    ],
)
def test_an_uploaded_photo_is_found_under_its_stored_name(tmp_path, name, uploaded_name):
    directories = create_photos(tmp_path, name, "other.jpg")
    assert directories.find_by_name(f"/data/upload/7/0badcafe-{uploaded_name}").path == name


def test_two_photos_with_one_stored_name_are_ambiguous(tmp_path):
    with pytest.raises(PhotoNotFoundError, match="ambiguous"):
        create_photos(tmp_path, "a b.jpg", "a_b.jpg").find_by_name(
            "/data/upload/7/0badcafe-a_b.jpg"
        )


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("s3://team/", "s3://team/a b%20?.jpg"),
        ("gs://team/", "gs://team/a b%20?.jpg"),
        ("https://example.org/", "https://example.org/a%20b%2520%3F.jpg"),
    ],
)
def test_only_web_urls_are_percent_encoded(tmp_path, url, expected):
    directories = create_photos(tmp_path, "a b%20?.jpg", url=url)
    assert directories.find_by_path("a b%20?.jpg").url == expected
    assert directories.find_by_path(expected).path == "a b%20?.jpg"
