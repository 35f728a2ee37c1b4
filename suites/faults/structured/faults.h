/* Each file here is one right kernel with a list of faults that can be switched on, one at a time.
 * `FAULT(x)` marks the line where that fault lives. The entry with NONE is right. */
#ifndef FAULTS_H
#define FAULTS_H

#include "../../kernels/c/element.h"

#define FAULT(name) (fault == name)
#define LANES 8

/* Rounded to the tensors' own type, as a variable of that type would be. */
INLINE real narrowed(real value) {
    DTYPE stored;
    STORE(Y, &stored, 0, value);
    return LOAD(Y, &stored, 0);
}

#endif
