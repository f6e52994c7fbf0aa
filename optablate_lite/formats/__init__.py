"""Users' files, read into plain values."""
