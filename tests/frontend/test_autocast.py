"""Under autocast each result has eager's dtype. The CPU's lists of ops are shorter than CUDA's."""

import pytest
import thunder
import torch
import torch.nn.functional as F

from tests.frontend.support import assert_matches_eager, fake, fx, jit, randn, traced


@pytest.mark.parametrize("wrap", [jit, fx])
def test_autocast_widens_as_eager_does(wrap, device):
    def fn(a, b):
        losses = F.l1_loss(a, b), F.kl_div(a, b.exp(), reduction="sum"), F.binary_cross_entropy_with_logits(a, b)
        return losses, a.norm(dim=1), torch.linalg.norm(a), F.cosine_similarity(a, b)

    a, b = (randn(device, 4, 64, dtype=torch.bfloat16, grad=False) for _ in range(2))
    with torch.autocast(torch.device(device).type, torch.bfloat16):
        assert_matches_eager(fn, a, b, wrap=wrap, rtol=2e-2, atol=1e-2)


def test_autocast_ends_with_its_context(device):
    jitted, x = jit(lambda x: torch.mm(x, x).sin()), torch.rand(4, 4, device=device)
    with torch.autocast(torch.device(device).type, torch.bfloat16):
        assert jitted(x).dtype == torch.bfloat16
    torch.testing.assert_close(jitted(x), torch.mm(x, x).sin())


def with_wide_results(x):
    return x.exp(), torch.log(x), x**2, x.square(), x.sum(-1), x.cumsum(0), x.logsumexp(0), F.softplus(x), x.rsqrt()


@pytest.mark.parametrize("wrap", [jit, fx])
def test_elementwise_ops_and_sums(wrap, device):
    x = (torch.rand(4, 64, device=device) + 0.5).bfloat16()
    with torch.autocast(device, torch.bfloat16):
        assert_matches_eager(with_wide_results, x, wrap=wrap)


def test_elementwise_ops_and_sums_are_float32_on_cuda():
    def fn(x):
        rows = (
            x.softmax(-1),
            x.log_softmax(-1),
            F.softmax(x, -1),
            F.log_softmax(x, -1),
            x.prod(0),
            F.layer_norm(x, (8,)),
        )
        return *with_wide_results(x), *rows, x.sin(), x.sum(dtype=torch.bfloat16)

    torch.set_autocast_enabled("cuda", True)  # The context manager would refuse on a machine without a GPU.
    try:
        results = thunder.last_traces(traced(fn, fake(4, 8, grad=False)))[0].output
    finally:
        torch.set_autocast_enabled("cuda", False)
    assert [result.dtype.bytes for result in results] == [4] * 15 + [2] * 2


@pytest.mark.parametrize("wrap", [jit, fx])
def test_batched_products_are_narrowed(wrap, device):
    def fn(a, b):
        return torch.bmm(a, b) + 1, a.baddbmm(a, b), torch.einsum("bij,bjk->bik", a, b), F.prelu(a, b[0, 0])

    with torch.autocast(device, torch.bfloat16):
        assert_matches_eager(fn, *(randn(device, 2, 4, 4) for _ in "ab"), wrap=wrap, rtol=5e-2, atol=1e-1)


def test_thunderfx_returns_eagers_dtype_where_thunder_has_another(device):
    x = (torch.rand(4, 4, device=device) + 0.5).bfloat16()
    with torch.autocast(device, torch.bfloat16):
        assert_matches_eager(lambda x: (x.prod(0) * 2, 1 / x), x, wrap=fx, rtol=2e-2, atol=0)


def test_a_product_that_is_exempt_from_autocast_has_a_float32_gradient(device):
    def fn(a):
        with torch.autocast(device, enabled=False):
            return (a @ a).sin()

    a = randn(device, 4, 4)
    with torch.autocast(device, torch.bfloat16):
        results = jit(fn)(a), fn(a)
    torch.testing.assert_close(*(torch.autograd.grad(result.sum(), a) for result in results))


def test_a_scatter_of_narrow_values_into_a_wide_base_is_promoted(device):
    def fn(base, index, values):
        if device == "cpu":
            return base.index_copy(0, index[:, 0], values)
        return base.scatter_add(0, index, values), base.index_put((index[:, 0],), values)

    index = torch.tensor([[2] * 4, [0] * 4], device=device)
    with torch.autocast(device, torch.bfloat16):
        assert_matches_eager(fn, randn(device, 3, 4), index, randn(device, 2, 4, dtype=torch.bfloat16))
