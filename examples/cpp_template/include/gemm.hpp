#pragma once
#include <cstdint>

namespace linalg {

// c[m,n] = a[m,k] b[k,n], all row-major.
template <typename T>
void gemm(std::int64_t m, std::int64_t n, std::int64_t k, const T *a, const T *b, T *c);

}
