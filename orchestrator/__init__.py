"""Build, launch and judge compute kernels."""
