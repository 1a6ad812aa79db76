"""A PyTorch classifier moved over with its weights and its DataLoader. It needs PyTorch.

python examples/from_pytorch.py
"""

import tempfile
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax
import torch
from flax import nnx
from torch import nn

import jaxtrain


class TorchNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(1, 8, 3, stride=2, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(8)
        self.head = nn.Sequential(nn.Linear(128, 32), nn.ReLU(), nn.Linear(32, 4))

    def forward(self, x):
        return self.head(self.norm(self.conv(x)).relu().flatten(1))


class Net(nnx.Module):
    """The same layers under the same names."""

    def __init__(self, rngs):
        self.conv = nnx.Conv(1, 8, (3, 3), strides=2, padding=1, use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(8, momentum=0.9, rngs=rngs)
        self.head = nnx.Sequential(
            nnx.Linear(128, 32, rngs=rngs), nnx.relu, nnx.Linear(32, 4, rngs=rngs)
        )

    def __call__(self, x):
        x = nnx.relu(self.norm(self.conv(jnp.moveaxis(x, 1, -1))))  # Channels go last,
        return self.head(jnp.moveaxis(x, -1, 1).reshape(len(x), -1))  # and first again to flatten.


def loss_fn(model, batch, key):
    images, labels = batch
    return optax.softmax_cross_entropy_with_integer_labels(model(images), labels)


def make_loader():
    """Noisy 8x8 pictures, labelled by their brighter quarter. The last batch is short."""
    random = torch.Generator().manual_seed(0)
    labels = torch.randint(4, (300,), generator=random)
    quarters = torch.eye(4)[labels].reshape(-1, 1, 2, 2).kron(torch.ones(4, 4))
    images = 0.4 * quarters + torch.randn(300, 1, 8, 8, generator=random)
    dataset = torch.utils.data.TensorDataset(images, labels)
    return torch.utils.data.DataLoader(dataset, batch_size=32, shuffle=True, generator=random)


def train_in_pytorch(net, loader, epochs):
    optimizer, losses = torch.optim.AdamW(net.train().parameters(), 1e-3, weight_decay=0.01), []
    for _ in range(epochs):
        for images, labels in loader:
            loss = nn.functional.cross_entropy(net(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    return losses


def main(folder):
    """Gives the largest gap between the outputs, and the next 20 losses of both."""
    torch.manual_seed(0)
    net, file = TorchNet(), Path(folder) / "best_model.pt"
    train_in_pytorch(net, make_loader(), epochs=2)
    torch.save({"epoch": 2, "model_state_dict": net.state_dict()}, file)

    model = jaxtrain.load_torch(Net(nnx.Rngs(0)), file)
    state = jaxtrain.TrainState.create(model, optax.adamw(1e-3, weight_decay=0.01))
    images = make_loader().dataset.tensors[0]
    gap = np.abs(state.model(images.numpy()) - net.eval()(images).detach().numpy()).max()

    losses = []

    @jaxtrain.on("on_train_batch_end")
    def record(trainer, metrics):
        losses.append(float(metrics["loss"]))

    jaxtrain.Trainer(state, loss_fn, make_loader(), callbacks=[record]).fit(epochs=2)
    return float(gap), losses, train_in_pytorch(net, make_loader(), epochs=2)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        gap, ours, theirs = main(folder)
    print(f"Outputs differ by at most {gap:.1e}.")
    print(f"The next {len(ours)} losses: {np.abs(np.subtract(ours, theirs)).max():.1e}.")
