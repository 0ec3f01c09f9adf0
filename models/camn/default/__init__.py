"""CAMN's default scorer. It turns posts into vectors, gathers evidence for each candidate, and scores the evidence."""
