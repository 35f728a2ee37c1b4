"""The plain values that the driver and the workers exchange."""
