"""From a file's bytes to the picture that a person sees. Preparation and prediction both use this."""

import contextlib
import functools
import io
import math
import re
import threading
import warnings
from typing import NamedTuple

import cv2
import numpy as np
import simplejpeg
from PIL import Image, ImageCms, UnidentifiedImageError

MAX_BYTES = 256 << 20
MAX_PIXELS = 200_000_000
MAX_ASPECT = 10  # the stored long side is at most this many times `shorter_side`
JPEG_QUALITY = 90
# Larger images are decoded one at a time, so that memory does not grow with the number of threads.
LARGE_PIXELS = 40_000_000

# Named, because some of Pillow's other readers start programs or take arbitrary bytes for an image.
_FORMATS = ("JPEG", "PNG", "GIF", "BMP", "PPM", "WEBP", "TIFF", "AVIF", "JPEG2000", "ICO")
_TOO_MANY_PIXELS = f"over the limit of {MAX_PIXELS:,} pixels"
_ORIENTATION_TAG, _BITS_PER_SAMPLE_TAG = 0x0112, 0x0102
_PNG_BIT_DEPTH = 24  # its position in the file
_SIGNATURE = re.compile(rb"\xff\xd8\xff|\x89PNG|GIF8|II\*\0|MM\0\*|RIFF....WEBP|....ftyp(avi|hei|mif)", re.S)
_LITTER = re.compile(
    r"(?:^|/)(?:\.(?!\.?/)|~\$|(?:__MACOSX|__pycache__|@eaDir|\$RECYCLE\.BIN|System Volume Information"
    r"|lost\+found|(?:eh)?thumbs\.db|desktop\.ini|Icon\r)(?:/|$))|(?::Zone\.Identifier|_\$folder\$)$",
    re.IGNORECASE,
)
_one_large_image = threading.Lock()

Image.MAX_IMAGE_PIXELS = MAX_PIXELS
# Pillow remarks on odd metadata without naming the file. What matters becomes an UnreadableImage.
warnings.filterwarnings("ignore", module=r"PIL\.")


class UnreadableImage(ValueError):
    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason


class StoredImage(NamedTuple):
    jpeg: bytes
    height: int
    width: int


def is_litter(relative_path: str) -> bool:
    """Whether a path is hidden, or left behind by an operating system or a notebook."""
    return _LITTER.search(relative_path) is not None


def size_fault(size: int) -> str:
    """Why a file of this many bytes is refused unread, or nothing."""
    if size > MAX_BYTES:
        return f"over the limit of {MAX_BYTES >> 20} MiB"
    return "" if size else "empty file"


def to_stored_jpeg(data: bytes, shorter_side: int, background: str) -> StoredImage:
    """Upright, sRGB, opaque and no larger than needed."""
    pixels = to_pixels(data, shorter_side, background)
    jpeg = simplejpeg.encode_jpeg(pixels, JPEG_QUALITY, colorsubsampling="420")
    return StoredImage(jpeg, pixels.shape[0], pixels.shape[1])


def to_pixels(data: bytes, shorter_side: int, background: str) -> np.ndarray:
    """What `to_stored_jpeg` encodes, as uint8 H x W x 3."""
    if fault := size_fault(len(data)):
        raise UnreadableImage(fault)
    try:
        with _open(data) as image:
            area = image.width * image.height
            if area > MAX_PIXELS:
                raise UnreadableImage(f"{_TOO_MANY_PIXELS}: {image.width:,} x {image.height:,}")
            with _one_large_image if area > LARGE_PIXELS else contextlib.nullcontext():
                return _render(image, data, shorter_side, background)
    except (UnreadableImage, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise UnreadableImage(_TOO_MANY_PIXELS) from None
    except UnidentifiedImageError:
        reason = "truncated or damaged: unreadable header" if _SIGNATURE.match(data) else "not an image"
        raise UnreadableImage(reason) from None
    except Exception as error:  # decoders raise nearly every type on damaged input
        raise UnreadableImage(f"truncated or damaged: {str(error).strip()}") from None


def _open(data: bytes) -> Image.Image:
    if data[4:8] != b"ftyp":
        return Image.open(io.BytesIO(data), formats=_FORMATS)
    _register_heif()
    with contextlib.suppress(UnidentifiedImageError, RuntimeError):
        return Image.open(io.BytesIO(data), formats=("AVIF",))
    return Image.open(io.BytesIO(data), formats=("HEIF",))


@functools.cache
def _register_heif() -> None:
    import pillow_heif  # slow to import, and few sets need it

    pillow_heif.register_heif_opener()


def _render(image: Image.Image, data: bytes, shorter_side: int, background: str) -> np.ndarray:
    scale = min(1, shorter_side / min(image.size), MAX_ASPECT * shorter_side / max(image.size))
    pixels = _quick_jpeg(image, data, scale) if image.format in ("JPEG", "MPO") else None
    width, height = image.size
    if pixels is None:
        image.draft(None, (math.ceil(width * scale), math.ceil(height * scale)))
        _mend_transparent_level(image, data)
        pixels = _opaque_rgb(image, background)
        if (image.width > image.height) != (width > height) and image.format == "TIFF":
            width, height = height, width  # some versions of Pillow turn a TIFF only as they load it
    pixels = _shrink(pixels, max(1, round(width * scale)), max(1, round(height * scale)))
    if image.mode in ("RGB", "P") and not image.has_transparency_data:
        pixels = _in_srgb(pixels, image)
    return np.ascontiguousarray(_upright(pixels, image))


def _quick_jpeg(image: Image.Image, data: bytes, scale: float) -> np.ndarray | None:
    """None for what Pillow reads better: print colours, and files with harmless flaws."""
    # libjpeg has fast code for halves, quarters and eighths only.
    step = next(step for step in (8, 4, 2, 1) if step * scale <= 1)
    try:
        # The marker mends a file that lacks nothing else; missing pixels are still an error.
        pixels = simplejpeg.decode_jpeg(
            data if data.endswith(b"\xff\xd9") else data + b"\xff\xd9",
            min_width=-(-image.width // step),
            min_height=-(-image.height // step),
        )
    except ValueError as error:
        if "premature end" in str(error).lower():
            raise UnreadableImage("truncated: the JPEG data ends early") from None
        return None
    return None if image.mode == "CMYK" else pixels


def _mend_transparent_level(image: Image.Image, data: bytes) -> None:
    """Pillow widens the greys of a 2- or 4-bit PNG to 8 bits, but not the one that is transparent."""
    if image.format == "PNG" and image.mode == "L" and "transparency" in image.info:
        white = 2 ** data[_PNG_BIT_DEPTH] - 1
        if image.info["transparency"] <= white:
            image.info["transparency"] *= 255 // white


def _opaque_rgb(image: Image.Image, background: str) -> np.ndarray:
    image.load()
    if image.mode.startswith(("I", "F")):
        image = _eight_bit_grey(image)
    if image.mode == "CMYK" and (transform := _to_srgb(image.info.get("icc_profile"), "CMYK")):
        return np.asarray(transform.apply(image))
    if not image.has_transparency_data:
        return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
    rgba = image.convert("RGBA")
    canvas = Image.new("RGB", image.size, background)
    # The profile describes the picture, not the background, so it is applied first.
    canvas.paste(Image.fromarray(_in_srgb(np.asarray(rgba.convert("RGB")), image)), mask=rgba.getchannel("A"))
    return np.asarray(canvas)


def _eight_bit_grey(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns nearly every deep image white."""
    values = np.nan_to_num(np.asarray(image, np.float32), posinf=0, neginf=0)
    bits = getattr(image, "tag_v2", {}).get(_BITS_PER_SAMPLE_TAG, (16,))[0]
    black, white = 0.0, 1.0 if image.mode == "F" else 2.0 ** min(bits, 16) - 1
    if values.min() < black or values.max() > white:  # measurements, with no agreed range
        black, white = min(black, float(values.min())), max(white, float(values.max()))
    grey = Image.fromarray(np.rint((values - black) * (255 / (white - black))).astype(np.uint8))
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(values != image.info["transparency"]).convert("L"))
    return grey


def _shrink(pixels: np.ndarray, width: int, height: int) -> np.ndarray:
    if pixels.shape[:2] == (height, width):
        return pixels
    ratio = max(pixels.shape[0] / height, pixels.shape[1] / width)
    if ratio > 2.1:
        return cv2.resize(pixels, (width, height), interpolation=cv2.INTER_AREA)
    # Up to a halving, a small blur and linear sampling antialias as well, at a fraction of the cost.
    if ratio > 1.05:
        side = min(0.25, (ratio * ratio - 1) / 12)  # gives the two the spread of a triangle filter
        pixels = cv2.GaussianBlur(pixels, (3, 3), math.sqrt(0.5 / math.log(1 / side - 2)))
    return cv2.resize(pixels, (width, height))


def _in_srgb(pixels: np.ndarray, image: Image.Image) -> np.ndarray:
    transform = _to_srgb(image.info.get("icc_profile"), "RGB")
    return np.asarray(transform.apply(Image.fromarray(pixels))) if transform else pixels


@functools.lru_cache(maxsize=64)
def _to_srgb(profile: bytes | None, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None when the profile is absent, unusable, or sRGB under any of its many names."""
    if not profile:
        return None
    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except (ImageCms.PyCMSError, OSError):
        return None
    if mode == "RGB":
        probe = np.ascontiguousarray(np.mgrid[15:256:48, 15:256:48, 15:256:48].T.reshape(1, -1, 3), np.uint8)
        if np.abs(np.asarray(transform.apply(Image.fromarray(probe)), int) - probe).max() <= 3:
            return None
    return transform


def _upright(pixels: np.ndarray, image: Image.Image) -> np.ndarray:
    try:
        orientation = image.getexif().get(_ORIENTATION_TAG)
    except Exception:  # viewers show a picture whose EXIF is damaged
        return pixels
    if orientation in (5, 6, 7, 8):
        pixels = cv2.transpose(pixels)
    for orientations, axis in (((2, 6), 1), ((4, 8), 0), ((3, 7), -1)):
        if orientation in orientations:
            return cv2.flip(pixels, axis)
    return pixels
