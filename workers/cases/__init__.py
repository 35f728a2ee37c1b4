"""The edge cases that an op supplies for the axes that a suite leaves out."""
