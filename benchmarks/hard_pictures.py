"""Seeded pictures that are unlike ordinary photos, and so test low precision hardest."""

import io
import string
from pathlib import Path

import numpy as np
import skimage.data
from PIL import Image, ImageDraw, ImageFilter, ImageFont

SIDE = 224  # the networks' own, so that no resize softens the pictures
SHAPE = (SIDE, SIDE, 3)
PHOTOS = ("astronaut", "chelsea", "coffee", "rocket")  # these come with scikit-image


def _photo(random):
    """A random square of a real photo, as floats."""
    image = Image.fromarray(getattr(skimage.data, random.choice(PHOTOS))())
    side = int(random.integers(min(image.size) // 2, min(image.size)))
    left, top = (int(random.integers(length - side)) for length in image.size)
    return np.array(image.crop((left, top, left + side, top + side)).resize((SIDE, SIDE)), float)


def _colour(random):
    return tuple(random.integers(256, size=3).tolist())


def dark(random):
    return _photo(random) * random.uniform(0.02, 0.15)


def pale(random):
    return 255 - (255 - _photo(random)) * random.uniform(0.03, 0.2)


def night(random):
    """Nearly black, with a few lights that set the scale for everything else."""
    pixels = dark(random)
    for row, column in random.integers(SIDE - 4, size=(random.integers(1, 8), 2)):
        pixels[row : row + 4, column : column + 4] = 255
    return pixels


def harsh(random):
    pixels = _photo(random)
    return 128 + (pixels - pixels.mean((0, 1))) * random.uniform(4, 30)


def blurred(random):
    return Image.fromarray(_photo(random).astype(np.uint8)).filter(ImageFilter.GaussianBlur(random.uniform(4, 16)))


def blocky(random):
    file = io.BytesIO()
    Image.fromarray(_photo(random).astype(np.uint8)).save(file, "JPEG", quality=int(random.integers(1, 8)))
    return Image.open(file)


def grainy(random):
    return _photo(random) + random.normal(0, random.uniform(20, 80), SHAPE)


def noise(random):
    return random.normal(128, random.choice([8, 60, 1000]), SHAPE)


def flat(random):
    return np.full(SHAPE, _colour(random))


def blank(random):
    return np.full(SHAPE, random.choice([0, 128, 255]))


def gradient(random):
    column = np.linspace(_colour(random), _colour(random), SIDE)
    return np.rot90(np.broadcast_to(column, SHAPE), random.integers(4))


def pattern(random):
    """Stripes or checks, in black and white."""
    rows, columns = np.indices((SIDE, SIDE)) // random.choice([1, 2, 3, 8, 16, 28])
    white = (columns + rows * random.integers(2)) % 2
    return np.broadcast_to(255 * white[..., None], SHAPE)


def drawn(random):
    image = Image.new("RGB", (SIDE, SIDE), "white")
    pen = ImageDraw.Draw(image)
    for _ in range(random.integers(1, 12)):
        corners = np.sort(random.integers(SIDE, size=(2, 2)), axis=0).flatten().tolist()
        random.choice([pen.ellipse, pen.rectangle, pen.line])(corners, fill=_colour(random), width=2)
    return image


def _words(most_lines, random):
    letters = list(string.ascii_letters + " " * 10)
    return "\n".join("".join(random.choice(letters, 40)) for _ in range(random.integers(most_lines) + 1))


def _written_on(image, ink, most_lines, random):
    words = _words(most_lines, random)
    font = ImageFont.load_default(int(random.integers(9, 32)))
    ImageDraw.Draw(image).multiline_text((4, 4), words, ink, font)
    return image


def text(random):
    paper, ink = random.permutation(["white", "black"])
    return _written_on(Image.new("RGB", (SIDE, SIDE), paper), ink, 15, random)


def captioned(random):
    """One sharp line of text on a faint photo."""
    return _written_on(Image.fromarray(pale(random).astype(np.uint8)), "black", 1, random)


def screenshot(random):
    """Grey panels and small print, shrunk as a real screenshot would be."""
    size = random.integers(300, 1200, size=2)
    image = Image.new("RGB", tuple(size.tolist()), "white")
    pen = ImageDraw.Draw(image)
    for _ in range(random.integers(3, 20)):
        corners = np.sort(random.integers(size, size=(2, 2)), axis=0).flatten().tolist()
        pen.rectangle(corners, fill=(int(random.integers(225, 256)),) * 3, outline="silver")
        pen.multiline_text(corners[:2], _words(4, random), _colour(random), ImageFont.load_default(14))
    return image.resize((SIDE, SIDE), Image.Resampling.BILINEAR)


PHOTO_KINDS = (dark, pale, night, harsh, blurred, blocky, grainy, captioned)
KINDS = (*PHOTO_KINDS, noise, flat, blank, gradient, pattern, drawn, text, screenshot)


def generate(each, seed=0):
    """`each` pictures of every kind, by name, as uint8 (SIDE, SIDE, 3)."""
    random = np.random.default_rng(seed)
    return {
        f"{kind.__name__}-{number}": np.array(kind(random), float).clip(0, 255).round().astype(np.uint8, order="C")
        for number in range(each)
        for kind in KINDS
    }


def write(folder, each, seed=0):
    for name, pixels in generate(each, seed).items():
        Image.fromarray(pixels).save(Path(folder, f"{name}.png"))
    return folder
