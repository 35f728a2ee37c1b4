"""`bench` and `tune`: both check a kernel before they time it, on the driver that `run` uses."""
