"""The layers that networks are built from, with one subclass of `plain.Ops` for each kind of hardware.

Feature maps are NCHW tensors in channels-last memory. The 8-bit layers are in `networks.int8`.
"""
