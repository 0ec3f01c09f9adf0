"""From an image's bytes to its upright, square picture, or to the reason that it has none."""
