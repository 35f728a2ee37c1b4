"""`--emulate aarch64` and `riscv64`: C and C++ kernels cross-compiled, and called under QEMU."""
