import numpy as np

import orchestrator


@orchestrator.op("x[*m,k], residual[*m,k], weight[k] -> y[*m,k], total[*m,k]")
def add_rms_norm(x, residual, weight, eps=1e-6):
    """Adds the residual, and returns the RMS norm of the sum and the sum itself."""
    total = x + residual
    rms = np.sqrt(np.mean(total**2, axis=-1, keepdims=True) + eps)
    return total / rms * weight, total
