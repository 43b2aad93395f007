import math

import pytest
import torch
from torch import tensor
from torch.distributions import kl_divergence

from fastrl.backend import CPU
from fastrl.nets.distributions import Categorical, Gaussian, Groups, gumbel
from fastrl.seeding import Stream

GROUPS = [(), (4,), (2, 2), (3, 1, 2)]


def ours(sizes, outputs, log_std, mask):
    return Categorical(outputs, Groups(sizes, CPU.device), mask) if sizes else Gaussian(outputs, log_std)


def twins(sizes, outputs, log_std, mask):
    """torch's own distributions, one for each part of an action."""
    if not sizes:
        return [torch.distributions.Normal(mean, std) for mean, std in zip(outputs.T, log_std.exp(), strict=True)]
    logits = outputs if mask is None else outputs.masked_fill(~mask, -1e4)
    return [torch.distributions.Categorical(logits=part) for part in logits.split(sizes, 1)]


def random_mask(sizes, rows):
    """Leaves at least one choice of each group legal."""
    scores = [torch.rand(rows, size) for size in sizes]
    return torch.cat([(part < 0.5) | (part == part.amax(1, keepdim=True)) for part in scores], 1)


@pytest.mark.parametrize(("sizes", "masked"), [((), False), *((sizes, m) for sizes in GROUPS[1:] for m in (0, 1))])
def test_distributions_match_torch(sizes, masked):
    width, mask = sum(sizes) or 3, random_mask(sizes, 6) if masked else None
    old, new = ((torch.randn(6, width), torch.randn(0 if sizes else width)) for _ in range(2))
    mine, theirs, weight = ours(sizes, *old, mask), twins(sizes, *old, mask), torch.randn(6)
    action = torch.stack([part.sample() for part in theirs], 1)

    def log_prob(*parameters):
        return sum(part.log_prob(x) for part, x in zip(twins(sizes, *parameters, mask), action.T, strict=True))

    def kl(*parameters):
        return sum(map(kl_divergence, theirs, twins(sizes, *parameters, mask)))

    torch.testing.assert_close(mine.log_prob(action.float()), log_prob(*old))
    torch.testing.assert_close(mine.kl(ours(sizes, *new, mask)), kl(*new))
    torch.testing.assert_close(mine.entropy(), sum(part.entropy() for part in theirs))
    torch.testing.assert_close(mine.score(action, weight), torch.autograd.functional.vjp(log_prob, old, weight)[1])
    curvature = torch.autograd.functional.hvp(lambda *parameters: kl(*parameters).mean(), old, new)[1]
    torch.testing.assert_close(mine.metric(*new), curvature)


def test_an_illegal_action_has_no_share_in_the_entropy_or_the_kl():
    logits, mask = torch.zeros(1, 3, requires_grad=True), tensor([[True, False, True]])
    masked = ours((3,), logits, None, mask)
    assert masked.probabilities().tolist() == [[0.5, 0, 0.5]]
    assert masked.entropy().item() == pytest.approx(0.693, abs=1e-3)
    assert masked.kl(ours((3,), tensor([[0.0, 50, 0]]), None, mask)).item() == 0
    (gradient,) = torch.autograd.grad(masked.entropy() + masked.log_prob(tensor([[0]])), logits)
    assert gradient[0].tolist() == pytest.approx([0.5, 0, -0.5])


def test_samples_follow_the_probabilities_of_each_group():
    groups, mask = Groups((2, 3), CPU.device), tensor([[True, True, True, False, True]])
    logits = tensor([[0.2, 0.8, 0.1, 0.6, 0.3]]).log()
    assert Categorical(logits, groups, mask).probabilities()[0].tolist() == pytest.approx([0.2, 0.8, 0.25, 0, 0.75])
    picks = groups.argmax(logits + gumbel(Stream(0, CPU), 40_000, 5), mask)
    assert (picks[:, 0].bincount() / 40_000).tolist() == pytest.approx([0.2, 0.8], abs=0.01)
    assert (picks[:, 1].bincount() / 40_000).tolist() == pytest.approx([0.25, 0, 0.75], abs=0.01)


def test_gumbel_noise_is_finite_when_a_draw_is_zero(monkeypatch):
    """Minus infinity would make the only legal action tie with the illegal ones."""
    monkeypatch.setattr(Stream, "uniform", lambda _, *shape: torch.zeros(shape))
    assert math.isfinite(gumbel(Stream(0, CPU), 1))
