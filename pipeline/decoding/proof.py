"""Proving that a baseline JPEG is whole, with no pass over its data on the CPU.

Where the data stops early but the end marker is there, a GPU's decoder fills the rest with an earlier picture's
pixels and says nothing. So the picture is made one row of blocks taller, and that row, coded with the file's own
tables, spells a number. The number comes out in its place only if exactly the right count of blocks came before it.

A unit is the group of blocks that a scan codes together: one to four of brightness, and one of each colour.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pipeline.decoding import libjpeg
from pipeline.decoding.jpeg import END, PLAIN_SIDES, Jpeg

BLOCK = 8
DIGITS = 32  # binary, one to a block
FEWEST_DIGITS = 16
STRIP_WIDTH = DIGITS * BLOCK
WEAKEST_WAVE, AMPLE_WAVE = 60, 128  # as coefficients: one of 60 moves a block's outer pixels by 10 of 255
LEAST_CONTRAST = 8  # between a block's two ends, summed over red, green and blue
MOST_UNITS_IN_A_ROW = 4000  # libjpeg takes pictures up to 65,500 pixels wide
NO_CHANGE = END_OF_BLOCK = 0  # the symbols of the DC and the AC tables that make a flat block
RESTARTS = bytes(range(0xD0, 0xD8))
FF, CODED_FF = b"\xff", b"\xff\0"


class Prepared(NamedTuple):
    """A JPEG as DALI is to get it, and the number that must then be seen in it."""

    pieces: Sequence[bytes | memoryview]
    height: int  # with the extra row
    digits: int = 0  # none if it has no extra row
    number: int = 0


class Grid(NamedTuple):
    """How a picture is cut into units."""

    across: int  # blocks of brightness in a unit
    down: int
    columns: int  # units in the picture
    rows: int

    @classmethod
    def of(cls, jpeg: Jpeg) -> "Grid":
        across, down = divmod(jpeg.components[1], 16) if len(jpeg.components) > 3 else (1, 1)
        return cls(across, down, -(-jpeg.width // (BLOCK * across)), -(-jpeg.height // (BLOCK * down)))


def as_it_is(jpeg: Jpeg) -> Prepared:
    return Prepared([*jpeg.tidy, END], jpeg.height)


def with_extra_row(jpeg: Jpeg, content_hash: str) -> Prepared | None:
    """None for the few plain baseline files that cannot take one. The hash gives each picture its own number."""
    grid = Grid.of(jpeg)
    height = grid.rows * grid.down * BLOCK + BLOCK
    digits = min(DIGITS, jpeg.width // BLOCK)
    (scan,) = jpeg.scans
    if jpeg.restart_interval or jpeg.restarts or digits < FEWEST_DIGITS or height not in PLAIN_SIDES:
        return None
    if scan.end - scan.start < 8 or scan.header[1:-3:2] != jpeg.components[0::3]:
        return None
    step = _step_of_first_wave(jpeg.quantisation_tables, jpeg.components[2])
    blocks = _blocks(jpeg.huffman_tables, scan.header[2:-3:2], step)
    if blocks is None:
        return None
    ending = jpeg.data[scan.end - 8 : scan.end]
    kept = _last_bits(ending, blocks.last_code)
    if kept is None:
        return None

    number = int(content_hash[:8], 16)
    row = _row(blocks, grid, f"{number:032b}"[:digits])
    pieces = list(jpeg.tidy)
    pieces[jpeg.frame_place] = jpeg.resized_frame(jpeg.width, height)
    pieces[-1] = pieces[-1][: -2 if ending.endswith(CODED_FF) else -1]
    return Prepared([*pieces, _packed(kept + row), END], height, digits, number)


def spelled(strips: np.ndarray, files: Sequence[Prepared]) -> np.ndarray:
    """Whether each file's number is in its strip: (n, STRIP_WIDTH, 3), from the last line of the decoded pictures."""
    numbers = np.array([file.number for file in files], ">u4")
    signs = np.unpackbits(numbers.view(np.uint8)).reshape(-1, DIGITS).astype(np.int16) * 2 - 1
    unused = np.arange(DIGITS) >= np.array([file.digits for file in files])[:, None]
    blocks = strips.reshape(-1, DIGITS, BLOCK, 3)
    contrast = signs * (blocks[:, :, 0].astype(np.int16) - blocks[:, :, -1]).sum(-1)
    weakest = np.where(unused, 3 * 255, contrast).min(1)
    strongest = np.where(unused, 0, contrast).max(1)
    # The blocks are all alike. One that is not began as something else, though its sign may be right by chance.
    return (weakest > LEAST_CONTRAST) & (weakest > 0.75 * strongest)


def tints_the_picture(jpeg: Jpeg, side: int) -> bool:
    """Whether a file that has been proved whole must be decoded again without its extra row.

    Where colour has half the lines, decoders blend each with the next. So a last line that touches the extra row
    takes a quarter of its colour. Unless the resize dilutes that, it can move ResNet's features to a cosine of 0.98.
    """
    return jpeg.height < 2 * side and jpeg.height % (2 * BLOCK) == 0 and Grid.of(jpeg).down == 2


def has_every_interval(jpeg: Jpeg) -> bool:
    """For a file with restart markers, where a decoder finds its place again and an extra row would prove nothing.

    The markers are counted, and the last interval is decoded as a small picture of its own.
    """
    grid = Grid.of(jpeg)
    markers, units_left = divmod(grid.columns * grid.rows - 1, jpeg.restart_interval)
    if units_left >= MOST_UNITS_IN_A_ROW or jpeg.restarts != (RESTARTS * (markers // 8 + 1))[:markers]:
        return False
    (scan,) = jpeg.scans
    pieces = list(jpeg.tidy)
    pieces[jpeg.frame_place] = jpeg.resized_frame((units_left + 1) * grid.across * BLOCK, grid.down * BLOCK)
    pieces[-1] = jpeg.data[jpeg.last_restart + 2 if markers else scan.start : scan.end]
    return libjpeg.is_faultless(b"".join([*pieces, END]))


class Blocks(NamedTuple):
    """The few blocks that the extra row is made of, as strings of bits in one file's codes."""

    flat: str  # of brightness
    waves: dict[str, str]  # by digit: for 1 the left end is the brighter, and for 0 the right
    colours: str  # one flat block of each
    last_code: str  # what ends the picture's own last block


def _row(blocks: Blocks, grid: Grid, digits: str) -> str:
    upper = [blocks.waves[digit] for digit in digits] + [blocks.flat] * (-len(digits) % grid.across)
    rest_of_unit = blocks.flat * (grid.across * (grid.down - 1)) + blocks.colours
    units = upper if grid.across == 1 else list(map(str.__add__, upper[0::2], upper[1::2]))
    flat_unit = blocks.flat * grid.across + rest_of_unit
    return rest_of_unit.join(units) + rest_of_unit + flat_unit * (grid.columns - len(units))


@functools.lru_cache(256)  # most encoders use the standard's tables
def _blocks(huffman_tables: bytes, selectors: bytes, step: int) -> Blocks | None:
    codes = _codes(huffman_tables)
    pairs = [(codes.get(selector >> 4, {}), codes.get(0x10 | selector & 0x0F, {})) for selector in selectors]
    if not all(NO_CHANGE in dc and END_OF_BLOCK in ac for dc, ac in pairs):
        return None
    dc, ac = pairs[0]
    # An AC symbol from 1 to 10 is the size in bits of the next coefficient. All ones is its largest value.
    strengths = {size: step * (2**size - 1) for size in sorted(ac)}
    usable = [size for size, strength in strengths.items() if strength >= WEAKEST_WAVE]
    if not usable:
        return None
    size = next((size for size in usable if strengths[size] >= AMPLE_WAVE), usable[-1])
    waves = {digit: dc[NO_CHANGE] + ac[size] + digit * size + ac[END_OF_BLOCK] for digit in "01"}
    flat, *colours = (dc[NO_CHANGE] + ac[END_OF_BLOCK] for dc, ac in pairs)
    return Blocks(flat, waves, "".join(colours), pairs[-1][1][END_OF_BLOCK])


def _codes(huffman_tables: bytes) -> dict[int, dict[int, str]]:
    """By table, the codes of the symbols 0 to 10, which are all that the extra row uses."""
    tables, at = {}, 0
    while at + 17 <= len(huffman_tables):
        name, counts = huffman_tables[at], huffman_tables[at + 1 : at + 17]
        codes, code, at = {}, 0, at + 17
        for length, count in enumerate(counts, 1):
            for place, symbol in enumerate(huffman_tables[at : at + count]):
                if symbol <= 10:
                    codes[symbol] = f"{code + place:0{length}b}"
            at += count
            code = (code + count) * 2
        tables[name] = codes
    return tables


def _step_of_first_wave(quantisation_tables: bytes, wanted: int) -> int:
    step = at = 0
    while at < len(quantisation_tables):
        is_wide, name = divmod(quantisation_tables[at], 16)
        width = 2 if is_wide else 1
        if name == wanted:
            step = int.from_bytes(quantisation_tables[at + 1 + width : at + 1 + 2 * width], "big")
        at += 1 + 64 * width
    return step


def _last_bits(ending: bytes, last_code: str) -> str | None:
    """The bits of the data's last byte, without the ones that pad it. None if it does not end with `last_code`."""
    bits = f"{int.from_bytes(ending.replace(CODED_FF, FF), 'big'):064b}"
    padding = _final_ones(bits) - _final_ones(last_code)
    if not 0 <= padding < 8 or not bits.endswith(last_code + "1" * padding):
        return None
    return bits[-8:][: 8 - padding]


def _final_ones(bits: str) -> int:
    return len(bits) - len(bits.rstrip("1"))


def _packed(bits: str) -> bytes:
    bits += "1" * (-len(bits) % 8)
    return int(bits, 2).to_bytes(len(bits) // 8, "big").replace(FF, CODED_FF)
