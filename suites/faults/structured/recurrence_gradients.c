/* Faulty gradients of scans, made from the right ones. */
#include "../../kernels/c/recurrences.c"

/* Each sample of the batch overwrites the gradients of the parameters. */
void scan_backward_last_sample(SCAN_INPUTS, const DTYPE *dy, DTYPE *du, DTYPE *ddelta, float *dA,
                               DTYPE *dB, DTYPE *dC, float *dD, DTYPE *dz, float *ddelta_bias,
                               SCAN_SIZES) {
    for (int64_t i = 0, at = 0, of = 0; i < b || !i; i++, at += d * l, of += n * l)
        selective_scan_backward(u + at, delta + at, A, B + of, C + of, D, z + at, delta_bias, dy + at,
                                du + at, ddelta + at, dA, dB + of, dC + of, dD, dz + at, ddelta_bias,
                                b > 0, d, l, n, softplus, gate);
}

/* Right as long as no loss depends on the last state. */
void rule_backward_ignores_last_state(RULE_INPUTS, const DTYPE *dy, const float *dnew_state,
                                      DTYPE *dq, DTYPE *dk, DTYPE *dv, float *dg, DTYPE *dbeta,
                                      float *dstate, RULE_SIZES) {
    float *zeros = calloc(b * h * d * e + 1, sizeof *zeros);
    gated_delta_rule_backward(q, k, v, g, beta, state, dy, zeros, dq, dk, dv, dg, dbeta, dstate, b,
                              t, h, d, e, normalize);
    free(zeros);
}
