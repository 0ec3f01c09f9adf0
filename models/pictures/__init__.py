"""Pictures below the models: those that no store has, and several to a row."""
