// DTYPE picks the instance: there is one build for each dtype of the suite.
#include <gemm.hpp>

extern "C" void gemm(std::int64_t m, std::int64_t n, std::int64_t k, const DTYPE *a, const DTYPE *b,
                     DTYPE *c) {
    linalg::gemm(m, n, k, a, b, c);
}
