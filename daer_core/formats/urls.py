"""Photos' paths inside the URLs that labelling tools show."""

from urllib.parse import unquote

LOCAL_FILES = "/data/local-files/?d="
# The path of such a URL is the object's key as it is, with no percent-encoding and no query.
OBJECT_STORE_SCHEMES = ("s3://", "gs://")


def extract_path(reference: str) -> str:
    """The path that a URL names, with forward slashes. A plain path stays as it is.

    >>> extract_path("https://example.org/cars/red%20one.jpg?signature=1")
    'example.org/cars/red one.jpg'
    >>> extract_path("/data/local-files/?d=cars/a.jpg"), extract_path("cars/100%25.jpg")
    ('cars/a.jpg', 'cars/100%25.jpg')
    >>> extract_path("s3://bucket/100%25 red?.jpg")
    'bucket/100%25 red?.jpg'
    """
    if reference.startswith(OBJECT_STORE_SCHEMES):
        return reference.partition("://")[2]
    if LOCAL_FILES in reference:
        reference = unquote(reference.partition(LOCAL_FILES)[2])
    elif "://" in reference:
        reference = unquote(reference.partition("://")[2].partition("?")[0])
    return reference.replace("\\", "/")
