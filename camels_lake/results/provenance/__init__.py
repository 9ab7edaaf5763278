"""The record of where a result came from, and the attributes in which it travels."""
