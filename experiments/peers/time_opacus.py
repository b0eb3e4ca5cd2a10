"""Opacus, fed from memory without a DataLoader."""

import itertools

import opacus
import torch
import workloads
from torch import nn


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        width = workloads.WIDTH
        self.table, self.norm = nn.Embedding(workloads.VOCABULARY, width), nn.LayerNorm(width)
        self.project, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.head = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 2))

    def forward(self, tokens):
        h = self.table(tokens)
        heads = self.project(h).unflatten(2, (3, workloads.HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
        return self.head(self.norm(h + self.mix(attended)).mean(1))


def torch_model(name):
    if name == "text":
        return Text()
    if name == "cifar":
        layers = []
        for before, after in itertools.pairwise((3, *workloads.CIFAR_FILTERS)):
            layers += [
                nn.Conv2d(before, after, 3, padding=1),
                nn.GroupNorm(8, after),
                nn.ReLU(),
                nn.MaxPool2d(2),
            ]
        return nn.Sequential(
            *layers, nn.Flatten(), nn.Linear(2048, 128), nn.ReLU(), nn.Linear(128, 10)
        )
    if name == "cnn":
        first = nn.Conv2d(1, 16, 8, 2, padding=3), nn.Tanh(), nn.MaxPool2d(2, 1)
        second = nn.Conv2d(16, 32, 4, 2), nn.Tanh(), nn.MaxPool2d(2, 1)
        return nn.Sequential(
            *first, *second, nn.Flatten(), nn.Linear(512, 32), nn.Tanh(), nn.Linear(32, 10)
        )
    layers = [nn.Flatten()]
    for before, after in itertools.pairwise(
        (784, *workloads.HIDDEN[name], workloads.CLASSES[name])
    ):
        layers += [nn.Linear(before, after), nn.ReLU()]
    return nn.Sequential(*layers[:-1])


def make_run(model, batch, mode):
    x, y = map(torch.tensor, workloads.data(model, 6000))
    x = x.long() if model == "text" else x.permute(0, 3, 1, 2).contiguous()
    net, loss = torch_model(model), nn.CrossEntropyLoss()
    net, optimizer, *rest = opacus.PrivacyEngine().make_private(
        module=net,
        optimizer=torch.optim.SGD(net.parameters(), 0.15),
        criterion=loss,
        data_loader=torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), batch),
        noise_multiplier=1.1,
        max_grad_norm=1.0,
        poisson_sampling=False,
        grad_sample_mode=mode,
    )
    loss = rest[0] if mode == "ghost" else loss

    def train(steps):
        for _ in range(steps):
            rows = torch.randint(6000, (batch,))
            optimizer.zero_grad()
            loss(net(x[rows]), y[rows]).backward()
            optimizer.step()
        next(net.parameters()).cpu()  # Waits for a GPU.

    return train


if __name__ == "__main__":
    workloads.serve(make_run)
