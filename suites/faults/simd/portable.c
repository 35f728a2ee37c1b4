/* A plain `char` is signed on x86, and unsigned on ARM and RISC-V. */
void dot_of_chars(const char *a, const char *b, int32_t *y, int64_t n) {
    uint32_t sum = 0;
    for (int64_t i = 0; i < n; i++) sum += a[i] * b[i];
    *y = sum;
}
