"""Heads with their losses, as functions of a hidden state, a weight, a bias and labels."""

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint


def flat_loss(logits, labels, **options):
    return F.cross_entropy(logits.reshape(-1, logits.shape[-1]), labels.reshape(-1), **options)


def plain(x, w, b, labels):
    return flat_loss(F.linear(x, w), labels)


def shifted_labels(x, w, b, labels):
    return flat_loss(F.linear(x, w).float(), F.pad(labels, (0, 1), value=-100)[:, 1:].contiguous())


def everything(x, w, b, labels):
    """A bias, a cast, a cap and a shift of the logits."""
    logits = 5 * torch.tanh(F.linear(x, w, b).float() / 5)
    return flat_loss(logits[:, :-1].contiguous(), labels[:, 1:])


def for_each_token(x, w, b, labels):
    return flat_loss(F.linear(x, w, b)[:, :-1], labels[:, 1:], reduction="none")


def summed(x, w, b, labels):
    return flat_loss(x @ w.T + b, labels.clamp_min(0), reduction="sum", ignore_index=3) / labels.ne(3).sum()


def smoothed_and_weighted(x, w, b, labels):
    return flat_loss(F.linear(x, w), labels, weight=b.detach().abs(), label_smoothing=0.1)


def classes_in_the_middle(x, w, b, labels):
    return F.cross_entropy(F.linear(x, w).transpose(1, 2), labels)


def padded_vocabulary(x, w, b, labels):
    return flat_loss(F.linear(x, w)[..., :-5], labels.clamp_max(w.shape[0] - 6))


def two_shifts(x, w, b, labels):
    logits = F.linear(x, w)[:, 2:]
    return flat_loss(logits[1:, :-1], labels[1:, 3:])


def log_softmax_and_nll(x, w, b, labels):
    return F.nll_loss(F.linear(x, w).log_softmax(-1).flatten(0, 1), labels.flatten())


def log_probabilities(x, w, b, labels):
    chosen = F.linear(x, w).log_softmax(-1).gather(-1, labels.clamp_min(0)[..., None]).squeeze(-1)
    return (chosen * labels.ge(0)).sum(-1)


def mean_log_probability(x, w, b, labels):
    return log_probabilities(x, w, b, labels).mean()


def z_loss(x, w, b, labels):
    logits = F.linear(x, w)
    return flat_loss(logits, labels) + 0.1 * logits.logsumexp(-1).square().mean()


def two_losses(x, w, b, labels):
    logits = F.linear(x, w)
    return flat_loss(logits, labels), logits.logsumexp(-1).square().mean()


def with_predictions(x, w, b, labels):
    logits = F.linear(x, w)
    return flat_loss(logits, labels), logits.argmax(-1)


def learnt_temperature(x, w, b, labels):
    return flat_loss(F.linear(x, w) * b[0].exp(), labels)


def squared_loss(x, w, b, labels):
    return plain(x, w, b, labels).square()


def masked_mean(x, w, b, labels):
    mask = labels.flatten() % 3 > 0
    return (flat_loss(F.linear(x, w), labels, reduction="none") * mask).sum() / mask.sum()


def tied_weight(x, w, b, labels):
    return plain(x + F.embedding(labels.clamp_min(0), w), w, b, labels)


def frozen_weight(x, w, b, labels):
    return plain(x, w.detach(), b, labels)


def frozen_input(x, w, b, labels):
    return plain(x.detach(), w, b, labels)


def strided_input(x, w, b, labels):
    return plain(x[:, :-1], w, b, labels[:, 1:])


def two_heads(x, w, b, labels):
    return plain(x, w, b, labels) + 0.3 * plain(x.sin(), w, b, labels.roll(1, 1))


def scaled_in_place(x, w, b, labels):
    return flat_loss(F.linear(x, w).div_(2), labels)


def checkpointed(x, w, b, labels):
    return checkpoint(plain, x, w, b, labels, use_reentrant=False)


def after_a_gated_block(x, w, b, labels):
    width = x.shape[-1]
    hidden = F.silu(F.linear(x, w[:width])) * F.linear(x, w[-width:])
    return plain(F.linear(hidden, w[width : 2 * width]), w, b, labels)


class _ClippedGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, gradient):
        return gradient.clamp(-1e-3, 1e-3)


def clipped_gradient(x, w, b, labels):
    """Its gradients are not proportional to the loss's."""
    return flat_loss(_ClippedGradient.apply(F.linear(x, w)), labels)


# These have to stay whole.


def returned_logits(x, w, b, labels):
    logits = F.linear(x, w)
    return flat_loss(logits, labels), logits


def returned_last_logits(x, w, b, labels):
    logits = F.linear(x, w)
    return flat_loss(logits, labels), logits.detach()[:, -1]


def centred_over_rows(x, w, b, labels):
    logits = F.linear(x, w)
    return flat_loss(logits - logits.mean((0, 1)), labels)


def scaled_by_the_largest(x, w, b, labels):
    logits = F.linear(x, w)
    return flat_loss(logits / logits.detach().amax(-1).mean(), labels)


def neighbouring_rows(x, w, b, labels):
    logits = F.linear(x, w)
    return flat_loss(logits[:, 1:] - logits[:, :-1], labels[:, 1:])


def peak_of_the_next_row(x, w, b, labels):
    logits = F.linear(x, w)
    return flat_loss(logits[:, :-1] * logits.detach().amax(-1, keepdim=True)[:, 1:], labels[:, 1:])


def time_first(x, w, b, labels):
    return flat_loss(F.linear(x, w).transpose(0, 1), labels.T)


def softmax_over_rows(x, w, b, labels):
    return F.linear(x, w).log_softmax(1)[..., 0].mean()


def further_layer(x, w, b, labels):
    return (F.linear(x, w).softmax(-1) @ w).square().mean()


def sorted_logits(x, w, b, labels):
    return flat_loss(F.linear(x, w).sort(-1)[0], labels)


def overwritten_labels(x, w, b, labels):
    logits = F.linear(x, w)
    return flat_loss(logits * labels.clamp_(min=1)[..., None].sqrt().reciprocal(), labels)
