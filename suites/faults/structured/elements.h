/* Loads and stores of tensors that have y's dtype. They are not inlined, so that a file with many
 * kernels builds quickly. */
#include "faults.h"

#define EACH(i, count) for (int64_t i = 0; i < (count); i++)
#define CALLED static __attribute__((noinline))

CALLED real get(const DTYPE *x, int64_t i) { return LOAD(Y, x, i); }
CALLED void put(DTYPE *y, int64_t i, real value) { STORE(Y, y, i, value); }
CALLED real stored(real value) { return narrowed(value); }
