"""The arithmetic of the file format: the random stream, sketches and summaries."""
