from torch import Tensor


def distribution_focal_loss(logits: Tensor, distances: Tensor) -> Tensor:
    """Cross-entropy against the two bins around each distance, weighted by nearness (Li et al. 2020).

    `logits` is (..., 4, R) and `distances` (..., 4), in strides. The result is the mean over the four sides.
    """
    distances = distances.clamp(0, logits.shape[-1] - 1.01)[..., None]
    lower = distances.long()
    log_p = logits.log_softmax(-1)
    return -log_p.gather(-1, lower).lerp(log_p.gather(-1, lower + 1), distances - lower).mean((-2, -1))
