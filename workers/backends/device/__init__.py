"""What CUDA and OpenCL share: everything above allocate, copy and launch."""
