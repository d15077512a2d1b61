"""The parts of a message that holds images."""

from pathlib import Path

from baton.v1.inference_pb2 import ContentPart, Image


def text_part(text: str) -> ContentPart:
    """Text before, between or after images."""
    return ContentPart(text=text)


def image_part(file: bytes | str | Path) -> ContentPart:
    """A PNG, JPEG, WebP or GIF file: its bytes, or the path to read them from."""
    return ContentPart(image=Image(data=file if isinstance(file, bytes) else Path(file).read_bytes()))


def image_url_part(url: str) -> ContentPart:
    """A `data:` URL, or one on a host that the router lists in `--image-host`."""
    return ContentPart(image=Image(url=url))
