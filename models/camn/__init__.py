"""Mention recommendation with a cross-attention memory network (Ma et al., SIGIR 2018)."""
