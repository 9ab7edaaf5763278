"""The four kinds of training set, with their labels, split and storage. None needs PyTorch."""
