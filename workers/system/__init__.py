"""What the machine provides: files, the environment, processes, and its CPU and memory."""
