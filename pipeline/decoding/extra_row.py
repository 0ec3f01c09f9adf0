"""Huffman-coding the extra row of blocks that `proof.py` adds to a JPEG. Codes are strings of "0" and "1".

A unit (JPEG's MCU) is the group of blocks that a scan codes together: one to four of brightness, and one of each
colour. A wave is a block whose brightness slopes from left to right, one way for the digit 1 and the other for 0.
"""

import functools
import math
import operator
from typing import NamedTuple

from pipeline.decoding.jpeg import COEFFICIENTS, GRAY, Jpeg

BLOCK = 8  # pixels a side
ENDING_BYTES = 8  # at the end of a scan's data, which hold its last code and any padding

# Strengths of a wave, as coefficients. One of 60 moves a block's outer pixels by 10 of 255.
WEAKEST_WAVE = 60
AMPLE_WAVE = 128

# Huffman tables, and the symbols in them that the extra row uses.
AC_TABLE = 0x10  # added to a table's number; DC tables have their number alone
CODE_LENGTHS = 16
NO_CHANGE = 0  # DC: as bright as the block before
END_OF_BLOCK = 0  # AC: all further coefficients are zero
LARGEST_SIZE = 10  # AC: a symbol from 1 to this is the size in bits of the next coefficient

FF = b"\xff"
CODED_FF = b"\xff\0"
Codes = dict[int, str]  # by symbol


class Grid(NamedTuple):
    """How a picture is divided into units."""

    blocks_across: int  # of brightness, in a unit
    blocks_down: int
    columns: int  # of units, in the picture
    rows: int

    @classmethod
    def of(cls, jpeg: Jpeg) -> "Grid":
        is_gray = len(jpeg.component_ids) == GRAY
        across, down = (1, 1) if is_gray else divmod(jpeg.sampling[0], 16)
        return cls(across, down, math.ceil(jpeg.width / (BLOCK * across)), math.ceil(jpeg.height / (BLOCK * down)))


class BlockCodes(NamedTuple):
    """The few blocks that the extra row is made of, in one file's Huffman codes."""

    flat: str  # of brightness
    waves: dict[str, str]  # by digit: for 1 the left end is the brighter, and for 0 the right
    flat_colours: str  # one block of each colour
    last_code: str  # what ends the picture's own last block


def append_row(jpeg: Jpeg, grid: Grid, digits: str) -> tuple[int, bytes] | None:
    """How many bytes to drop from the end of the coded data, and what to put there for a row that shows `digits`.

    None if the file's tables cannot code such a row, or its data does not end with an end-of-block code.
    """
    (scan,) = jpeg.scans
    if scan.end - scan.start < ENDING_BYTES or scan.component_ids != jpeg.component_ids:
        return None
    step = _quantisation_step_of_wave(jpeg.quantisation_tables, jpeg.first_quantisation_table)
    blocks = _block_codes(jpeg.huffman_tables, scan.table_selectors, step)
    if blocks is None:
        return None
    ending = jpeg.data[scan.end - ENDING_BYTES : scan.end]
    last_bits = _last_byte_without_padding(ending, blocks.last_code)
    if last_bits is None:
        return None
    last_byte_length = len(CODED_FF) if ending.endswith(CODED_FF) else 1
    return last_byte_length, _as_coded_bytes(last_bits + _row_bits(blocks, grid, digits))


def _row_bits(blocks: BlockCodes, grid: Grid, digits: str) -> str:
    """One row of units. The top blocks of brightness show the digits, and all other blocks are flat."""
    top_blocks = [blocks.waves[digit] for digit in digits]
    if grid.blocks_across == 1:
        unit_tops = top_blocks
    else:
        top_blocks += [blocks.flat] * (len(digits) % 2)
        unit_tops = list(map(operator.add, top_blocks[0::2], top_blocks[1::2]))
    rest_of_unit = blocks.flat * (grid.blocks_across * (grid.blocks_down - 1)) + blocks.flat_colours
    units_with_digits = rest_of_unit.join(unit_tops) + rest_of_unit
    flat_unit = blocks.flat * grid.blocks_across + rest_of_unit
    return units_with_digits + flat_unit * (grid.columns - len(unit_tops))


@functools.lru_cache(256)  # most encoders use the standard's tables
def _block_codes(huffman_tables: bytes, table_selectors: bytes, quantisation_step: int) -> BlockCodes | None:
    tables = _parse_huffman_tables(huffman_tables)
    components = []  # the DC and the AC codes of each
    for selector in table_selectors:
        dc_number, ac_number = divmod(selector, 16)
        dc = tables.get(dc_number, {})
        ac = tables.get(AC_TABLE + ac_number, {})
        if NO_CHANGE not in dc or END_OF_BLOCK not in ac:
            return None
        components.append((dc, ac))
    flat, *flat_colours = [dc[NO_CHANGE] + ac[END_OF_BLOCK] for dc, ac in components]

    dc, ac = components[0]
    size = _size_of_wave(ac, quantisation_step)
    if size is None:
        return None
    # A coefficient of all ones is the largest of its size, and one of all zeros is its negative.
    waves = {digit: dc[NO_CHANGE] + ac[size] + digit * size + ac[END_OF_BLOCK] for digit in "01"}
    _, last_ac = components[-1]
    return BlockCodes(flat, waves, "".join(flat_colours), last_ac[END_OF_BLOCK])


def _size_of_wave(ac: Codes, quantisation_step: int) -> int | None:
    """The smallest size in bits that makes an ample wave, or else the largest that makes a visible one."""
    visible = None
    for size in sorted(ac):
        strength = quantisation_step * (2**size - 1)
        if strength >= AMPLE_WAVE:
            return size
        if strength >= WEAKEST_WAVE:
            visible = size
    return visible


def _parse_huffman_tables(data: bytes) -> dict[int, Codes]:
    """By table, the codes of the symbols up to LARGEST_SIZE.

    A table is its number, the count of codes of each length, and their symbols.
    """
    tables = {}
    position = 0
    while position + 1 + CODE_LENGTHS <= len(data):
        table_number = data[position]
        counts = data[position + 1 : position + 1 + CODE_LENGTHS]
        position += 1 + CODE_LENGTHS
        codes = {}
        first_code = 0  # of the current length
        for length, count in enumerate(counts, start=1):
            for code, symbol in enumerate(data[position : position + count], start=first_code):
                if symbol <= LARGEST_SIZE:
                    codes[symbol] = f"{code:0{length}b}"
            position += count
            first_code = (first_code + count) * 2
        tables[table_number] = codes
    return tables


def _quantisation_step_of_wave(data: bytes, wanted_table: int) -> int:
    """The step of a table's second coefficient, which is the wave. 0 if there is no such table."""
    step = 0
    position = 0
    while position < len(data):
        is_16_bit, table_number = divmod(data[position], 16)
        step_bytes = 2 if is_16_bit else 1
        if table_number == wanted_table:  # a later table with the same number replaces it
            second_step = position + 1 + step_bytes
            step = int.from_bytes(data[second_step : second_step + step_bytes], "big")
        position += 1 + COEFFICIENTS * step_bytes
    return step


def _last_byte_without_padding(ending: bytes, last_code: str) -> str | None:
    """The bits of the data's last byte, without the ones that pad it. None if it does not end with `last_code`."""
    value = int.from_bytes(ending.replace(CODED_FF, FF), "big")
    bits = f"{value:b}".zfill(8 * ENDING_BYTES)
    padding = _count_final_ones(bits) - _count_final_ones(last_code)
    if not 0 <= padding < 8 or not bits.endswith(last_code + "1" * padding):
        return None
    last_byte = bits[-8:]
    return last_byte[: 8 - padding]


def _count_final_ones(bits: str) -> int:
    return len(bits) - len(bits.rstrip("1"))


def _as_coded_bytes(bits: str) -> bytes:
    bits += "1" * (-len(bits) % 8)
    return int(bits, 2).to_bytes(len(bits) // 8, "big").replace(FF, CODED_FF)
