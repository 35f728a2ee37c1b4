#include <algorithm>
#include <gemm.hpp>

namespace linalg {

template <typename T>
void gemm(std::int64_t m, std::int64_t n, std::int64_t k, const T *a, const T *b, T *c) {
    std::fill_n(c, m * n, T{0});
    for (std::int64_t block = 0; block < k; block += BLOCK)
        for (std::int64_t i = 0; i < m; i++)
            for (std::int64_t p = block; p < std::min(block + BLOCK, k); p++)
                for (std::int64_t j = 0; j < n; j++) c[i * n + j] += a[i * k + p] * b[p * n + j];
}

template void gemm(std::int64_t, std::int64_t, std::int64_t, const float *, const float *, float *);
template void gemm(std::int64_t, std::int64_t, std::int64_t, const double *, const double *, double *);

}
