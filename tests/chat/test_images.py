"""Reading the images of a chat's messages."""

import base64
import struct
import zlib

import pytest
from PIL import Image

from optimum_ext.chat.images import check_sizes, decode_image, take_images
from optimum_ext.errors import InputError
from tests.vision import as_file, data_url, picture

FILE = as_file(picture(0))


def claiming(width, height):
    """A PNG whose header has this size."""
    header = b"IHDR" + struct.pack(">II", width, height) + FILE[24:29]
    return FILE[:12] + header + struct.pack(">I", zlib.crc32(header)) + FILE[33:]


def test_each_spelling_of_a_part_gives_the_same_pixels(tmp_path):
    (path := tmp_path / "a picture.png").write_bytes(FILE)
    wrapped = "data:image/png;name=a;BASE64," + base64.encodebytes(FILE).decode().rstrip("=\n")
    parts = [
        *({"type": "image", "image": source} for source in (picture(0), FILE, path, str(path), data_url(FILE))),
        {"type": "image", "path": str(path)},
        {"type": "image", "base64": base64.b64encode(FILE).decode()},
        {"type": "image_url", "image_url": {"url": wrapped}},
        {"type": "input_image", "image_url": data_url(FILE)},
    ]
    messages, files = take_images([{"role": "user", "content": [{"type": "text", "text": "a"}, *parts]}])
    assert messages[0]["content"] == [{"type": "text", "text": "a"}, *[{"type": "image"}] * len(parts)]
    assert [decode_image(file).tobytes() for file in files] == [picture(0).tobytes()] * len(parts)


def test_an_image_is_read_as_a_viewer_shows_it():
    turned = Image.Exif()
    turned[0x0112] = 6
    assert decode_image(as_file(picture(0, 40, 24), "JPEG", exif=turned)).size == (24, 40)
    assert decode_image(as_file(Image.new("RGBA", (2, 2), (0, 0, 0, 0)))).getpixel((0, 0)) == (255, 255, 255)
    assert decode_image(as_file(Image.new("I;16", (2, 2), 0x8000))).getpixel((0, 0)) == (128, 128, 128)
    assert decode_image(as_file(Image.new("CMYK", (2, 2), (0, 255, 255, 0)), "TIFF")).getpixel((0, 0)) == (255, 0, 0)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "in none of the formats"),
        (as_file(picture(0), "EPS"), "in none of the formats"),
        (FILE[:200], "is damaged"),
        (claiming(8192, 8193), "limit of 67,108,864 pixels"),
        (claiming(100_000, 100_000), "limit of 67,108,864 pixels"),
    ],
    ids=["empty", "postscript", "cut", "large", "huge"],
)
def test_a_bad_image_is_refused(data, message):
    with pytest.raises(InputError, match=message):
        decode_image(data)


def test_a_prompts_images_have_a_limit_together():
    with pytest.raises(InputError, match="pixels in all"):
        check_sizes([claiming(8000, 8000)] * 5)
    with pytest.raises(InputError, match="257 images"):
        check_sizes([FILE] * 257)


@pytest.mark.parametrize("url", ["http://127.0.0.1:9/a.png", "file:///a.png", "data:image/png,abc"])
def test_no_address_is_fetched(url):
    with pytest.raises(InputError, match="must be a data URL"):
        take_images([{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}])
