"""Categories and experts for questions with pictures (Srivastava et al., 2018)."""
