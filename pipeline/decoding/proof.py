"""Proving that a baseline JPEG is whole, with no pass over its data on the CPU.

Where the data stops early but the end marker is there, a GPU's decoder silently fills the rest with an earlier
picture's pixels. So the picture is made one row of blocks taller, and that row shows a number, one binary digit to
a block. The number comes out in its place only if exactly the right count of blocks came before it.

`extra_row.py` codes that row. A strip is the start of a decoded picture's last line, from which the number is read.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pipeline.decoding import extra_row, libjpeg, markers, plain, zeros
from pipeline.decoding.extra_row import BLOCK, Grid
from pipeline.decoding.jpeg import END, Jpeg

DIGITS = 32
FEWEST_DIGITS = 16
STRIP_WIDTH = DIGITS * BLOCK
# A block's contrast is the difference between its two ends, summed over red, green and blue.
LEAST_CONTRAST = 8
GREATEST_CONTRAST = 3 * 255
LEAST_SHARE_OF_STRONGEST = 0.75
MOST_UNITS_IN_A_ROW = 4000  # libjpeg takes pictures up to 65,500 pixels wide


class PreparedJpeg(NamedTuple):
    """A JPEG as DALI is to get it, and the number that must then be seen in it."""

    pieces: Sequence[bytes | memoryview]
    height: int  # with the extra row
    digit_count: int = 0  # 0 if it has no extra row
    number: int = 0  # of DIGITS digits, the first `digit_count` of which are shown


def without_extra_row(jpeg: Jpeg) -> PreparedJpeg:
    return PreparedJpeg([*jpeg.pieces, END], jpeg.height)


def with_extra_row(jpeg: Jpeg, content_hash: str) -> PreparedJpeg | None:
    """None for the few plain baseline files that cannot take one. The hash gives each picture its own number."""
    grid = Grid.of(jpeg)
    height = (grid.rows * grid.blocks_down + 1) * BLOCK
    digit_count = min(DIGITS, jpeg.width // BLOCK)
    if jpeg.restart_interval or jpeg.restarts or digit_count < FEWEST_DIGITS or height not in plain.SIDES:
        return None

    number = int(content_hash[: DIGITS // 4], 16)
    digits = f"{number:b}".zfill(DIGITS)[:digit_count]
    change = extra_row.append_row(jpeg, grid, digits)
    if change is None:
        return None
    dropped_bytes, new_ending = change
    *headers, coded_data = jpeg.pieces_with_size(jpeg.width, height)
    return PreparedJpeg([*headers, coded_data[:-dropped_bytes], new_ending, END], height, digit_count, number)


def spelled(strips: np.ndarray, files: Sequence[PreparedJpeg]) -> np.ndarray:
    """Whether each file's number is seen in its strip. `strips` is (n, STRIP_WIDTH, 3)."""
    numbers = np.array([file.number for file in files], ">u4")
    digits = np.unpackbits(numbers.view(np.uint8)).reshape(-1, DIGITS)
    expected_signs = 2 * digits.astype(np.int16) - 1
    digit_counts = np.array([file.digit_count for file in files])
    is_shown = np.arange(DIGITS) < digit_counts[:, None]

    blocks = strips.reshape(-1, DIGITS, BLOCK, 3)
    left_ends = blocks[:, :, 0].astype(np.int16)
    right_ends = blocks[:, :, -1]
    contrast = expected_signs * (left_ends - right_ends).sum(axis=-1)
    weakest = np.where(is_shown, contrast, GREATEST_CONTRAST).min(axis=1)
    strongest = np.where(is_shown, contrast, 0).max(axis=1)
    # The blocks are all alike. One that is not began as something else, though its sign may be right by chance.
    return (weakest > LEAST_CONTRAST) & (weakest > LEAST_SHARE_OF_STRONGEST * strongest)


def extra_row_tints_picture(jpeg: Jpeg, side: int) -> bool:
    """Whether a file that has been proved whole must be decoded again without its extra row.

    Where colour has half the lines, decoders blend each with the next. So a last line that touches the extra row
    takes a quarter of its colour. Unless the resize dilutes that, it can move ResNet's features to a cosine of 0.98.
    """
    is_diluted = jpeg.height >= 2 * side
    touches_extra_row = jpeg.height % (2 * BLOCK) == 0
    return not is_diluted and touches_extra_row and Grid.of(jpeg).blocks_down == 2


def markers_show_it_whole(jpeg: Jpeg) -> bool:
    """Whether a file that has no extra row can do without libjpeg's check of all its blocks."""
    coded_bits = 8 * (jpeg.scans[-1].end - jpeg.scans[0].start)
    block_count = jpeg.width * jpeg.height // BLOCK**2
    if zeros.may_be_in_jpeg(jpeg) or coded_bits < block_count:  # each block takes at least a bit
        return False
    return jpeg.progressive or (jpeg.restart_interval > 0 and has_every_interval(jpeg))


def has_every_interval(jpeg: Jpeg) -> bool:
    """For a file with restart markers, where a decoder finds its place again and an extra row would prove nothing.

    The markers are counted, and the last interval is decoded as a small picture of its own.
    """
    grid = Grid.of(jpeg)
    unit_count = grid.columns * grid.rows
    marker_count = (unit_count - 1) // jpeg.restart_interval
    last_interval_units = unit_count - marker_count * jpeg.restart_interval
    cycles = marker_count // len(markers.RESTARTS) + 1
    expected_markers = (markers.RESTARTS * cycles)[:marker_count]
    if last_interval_units > MOST_UNITS_IN_A_ROW or jpeg.restarts != expected_markers:
        return False

    (scan,) = jpeg.scans
    last_interval_start = jpeg.last_restart + 2 if marker_count else scan.start
    width = last_interval_units * grid.blocks_across * BLOCK
    *headers, _ = jpeg.pieces_with_size(width, height=grid.blocks_down * BLOCK)
    return libjpeg.decodes_without_warning(b"".join([*headers, jpeg.data[last_interval_start : scan.end], END]))
