"""Reading files, decoding chunks and parsing text, all without holding the GIL."""
