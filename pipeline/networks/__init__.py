"""The pretrained networks, built from their published tensors for inference, and the code that loads and runs them.

`engine` loads them, `runner` batches a shard's pictures, and `backbone` runs one network.
"""
