"""CAMN's network as published, and the neural and naive Bayes methods that the paper compares it with."""
