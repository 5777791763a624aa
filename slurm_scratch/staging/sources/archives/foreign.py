"""Names the formats that --extract does not read, so that none is taken for a damaged archive."""

import re

_STARTS = {
    rb"7z\xbc\xaf\x27\x1c": "a 7z archive",
    rb"Rar!\x1a\x07": "a RAR archive",
    rb"07070[127]|\xc7\x71|\x71\xc7": "a cpio archive",
    rb"!<arch>\n": "an ar archive or a Debian package",
    rb"\xed\xab\xee\xdb": "an RPM package",
    rb"MSCF\0": "a cabinet archive",
    rb"xar!": "a xar archive",
    rb"hsqs": "a SquashFS image",
    rb"\x04\x22\x4d\x18|\x02\x21\x4c\x18": "compressed with lz4",
    rb"LZIP": "compressed with lzip",
    rb"\x89LZO": "compressed with lzop",
    rb"LRZI": "compressed with lrzip",
    rb"version https://git-lfs": "a Git LFS pointer",
    rb"(?i)\s*<(!doctype html|html)": "a web page",
}


def name(start: bytes) -> str | None:
    return next((kind for pattern, kind in _STARTS.items() if re.match(pattern, start)), None)
