/* Faulty AdamW. Every setting is rounded to float first, as in llm.c. */
#include "faults.h"

enum fault {
    NONE,
    EPS_BEFORE_CORRECTION,
    COUPLED_DECAY,
    STEP_OFF_BY_ONE,
    SHORT_STEP,
    CORRECTION_ENDS,
    STORES_CORRECTED,
    DECAYS_AFTER,
};

#define TENSORS                                                                                  \
    const float *param, const float *grad, const float *exp_avg, const float *exp_avg_sq,        \
        float *new_param, float *new_exp_avg, float *new_exp_avg_sq, int64_t n

INLINE float lerp(float start, float end, float weight) {
    return fmaf(weight, end, fmaf(-weight, start, start));
}

static void adamw(enum fault fault, TENSORS, float lr, float beta1, float beta2, float eps,
                  float decay, int64_t step) {
    step = FAULT(SHORT_STEP) ? (uint16_t)step : step + FAULT(STEP_OFF_BY_ONE);
    float first = 1 - powf(beta1, step), second = 1 - powf(beta2, step);
    if (FAULT(CORRECTION_ENDS) && step > 1000) second = 1;
    for (int64_t i = 0; i < n; i++) {
        float p = param[i], g = FAULT(COUPLED_DECAY) ? grad[i] + decay * p : grad[i];
        float m = lerp(g, exp_avg[i], beta1), v = lerp(g * g, exp_avg_sq[i], beta2);
        float size = FAULT(EPS_BEFORE_CORRECTION) ? (sqrtf(v) + eps) / sqrtf(second)
                                                  : sqrtf(v / second) + eps;
        float update = m / first / size, decayed = FAULT(DECAYS_AFTER) ? p - lr * update : p;
        new_param[i] = p - lr * (update + (FAULT(COUPLED_DECAY) ? 0 : decay * decayed));
        new_exp_avg[i] = FAULT(STORES_CORRECTED) ? m / first : m;
        new_exp_avg_sq[i] = v;
    }
}

#define ENTRY(name, fault)                                                                       \
    void adamw_##name(TENSORS, double lr, double beta1, double beta2, double eps, double decay,  \
                      int64_t step) {                                                            \
        adamw(fault, param, grad, exp_avg, exp_avg_sq, new_param, new_exp_avg, new_exp_avg_sq, n, \
              lr, beta1, beta2, eps, decay, step);                                               \
    }

ENTRY(right, NONE)
ENTRY(eps_before_correction, EPS_BEFORE_CORRECTION)
ENTRY(coupled_decay, COUPLED_DECAY)
ENTRY(step_off_by_one, STEP_OFF_BY_ONE)
ENTRY(short_step, SHORT_STEP)
ENTRY(correction_ends, CORRECTION_ENDS)
ENTRY(stores_corrected, STORES_CORRECTED)
ENTRY(decays_after, DECAYS_AFTER)
