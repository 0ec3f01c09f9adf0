"""The features and tags of a table's pictures: from the store, or computed for pictures that no store has."""
