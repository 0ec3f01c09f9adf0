"""CQA assigns categories to a question with a picture, and ranks its likely answerers (Srivastava et al., 2018).

The modules here serve both presets. `default/` and `paper/` each hold one way to score the labels.
"""
