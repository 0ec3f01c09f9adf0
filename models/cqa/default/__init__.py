"""CQA's default preset. It computes evidence for each pair of a question and a label, and a small network weighs it."""
