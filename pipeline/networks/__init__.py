"""The pretrained networks, built from their published tensors for inference alone."""
