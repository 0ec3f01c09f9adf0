"""Mention recommendation with a cross-attention memory network (Ma et al., SIGIR 2018).

This folder holds what all variants share: the history, the candidates and the metrics. The rankers are in default/
and paper/.
"""
