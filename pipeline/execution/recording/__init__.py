"""The steps between a finished task and the end of a run: completing its rows, counting them, and checking them."""
