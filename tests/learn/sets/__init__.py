"""Tests of the training sets, which need no PyTorch."""
