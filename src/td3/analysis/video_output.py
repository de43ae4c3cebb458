"""Overwrite protection for videos."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from td3.output_files import OutputType, write_output_file
from td3.runs.writer import translate_write_errors

MARKER = b"Recorded by keras-td3"
VIDEO = OutputType("video", (rb"\A(GIF8|(?s:....)ftyp)", MARKER))

GIF_COMMENT_EXTENSION, GIF_BLOCK_TERMINATOR, GIF_TRAILER = b"\x21\xfe", b"\x00", b"\x3b"
MP4_BOX_HEADER_SIZE = 8


@contextlib.contextmanager
def write_video_file(path: Path) -> Iterator[Path]:
    """Like `write_output_file`, and mark the GIF or MP4 so that td3 may replace it later."""
    with translate_write_errors(path), write_output_file(path, VIDEO) as temporary_path:
        yield temporary_path
        with temporary_path.open("r+b") as file:
            if path.suffix.lower() == ".gif":
                file.seek(-len(GIF_TRAILER), os.SEEK_END)
                comment = GIF_COMMENT_EXTENSION + bytes([len(MARKER)]) + MARKER
                file.write(comment + GIF_BLOCK_TERMINATOR + GIF_TRAILER)
            else:  # players skip an MP4 box of type "free"
                file.seek(0, os.SEEK_END)
                file.write((MP4_BOX_HEADER_SIZE + len(MARKER)).to_bytes(4) + b"free" + MARKER)
