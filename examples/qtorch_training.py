"""A script written against QPyTorch. Its first two lines are all that was added."""

import fewbits.compat

fewbits.compat.install()

import torch
from qtorch import BlockFloatingPoint, FloatingPoint
from qtorch.auto_low import lower
from qtorch.optim import OptimLP
from qtorch.quant import Quantizer, quantizer

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
low, high = FloatingPoint(exp=5, man=2), FloatingPoint(exp=6, man=9)

# Points inside and outside a circle.
points = torch.randn(1024, 2, device=device)
labels = (points.norm(dim=1) > 1.2).long()

model = torch.nn.Sequential(
    Quantizer(BlockFloatingPoint(wl=8), forward_rounding="nearest"),
    torch.nn.Linear(2, 64),
    torch.nn.ReLU(inplace=True),
    torch.nn.Linear(64, 2),
).to(device)
lower(model, layer_types=["linear"], forward_number=low, backward_number=low)
optimizer = OptimLP(
    torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9),
    weight_quant=quantizer(low, forward_rounding="nearest"),
    grad_quant=quantizer(low),
    momentum_quant=quantizer(high),
    acc_quant=quantizer(high),
)

for step in range(201):
    scores = model(points)
    loss = torch.nn.functional.cross_entropy(scores, labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 50 == 0:
        accuracy = (scores.argmax(1) == labels).float().mean()
        print(f"step {step:3}: loss {loss.item():.3f}, accuracy {accuracy.item():.1%}")
