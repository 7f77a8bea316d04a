import torch


def passes(function, layer, x):
    """The result, and the gradients of x and of the parameters."""
    x = x.detach().requires_grad_()
    layer.zero_grad()
    y = function(x)
    y.backward(torch.linspace(-1, 2, y.numel(), device=y.device).view(y.shape).sin().to(y.dtype))
    return y, x.grad, *(p.grad for p in layer.parameters())
