"""Small files whose headers claim any size."""

import struct
import zlib

from tests.support.image_sets import picture


def png_declaring(width, height):
    png = picture(1, "PNG")
    header = b"IHDR" + struct.pack(">II", width, height) + png[24:29]
    return png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]
