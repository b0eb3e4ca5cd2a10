"""Audits Opacus, as an example of a trainer that takes arrays and returns a predict function.

python -m tfaudit.run --model=none --trainer=experiments/audit_opacus.py:train --python=PYTHON
"""

import opacus
import torch


def train(x, y, config):
    x, y = torch.from_numpy(x).flatten(1), torch.from_numpy(y).long()
    layer = torch.nn.Linear(x.shape[1], int(y.max()) + 1)
    for weight in layer.parameters():  # A fixed start leaks the most, so it tests the hardest.
        torch.nn.init.zeros_(weight)
    model = opacus.GradSampleModule(layer)
    optimizer = opacus.optimizers.DPOptimizer(
        torch.optim.SGD(model.parameters(), config.learning_rate),
        noise_multiplier=config.noise_multiplier,
        max_grad_norm=config.l2_norm_clip,
        expected_batch_size=config.batch_size,
    )
    # The rate and the steps come from config, not from len(x), which differs between the sides.
    batches = opacus.utils.uniform_sampler.UniformWithReplacementSampler(
        num_samples=len(x), sample_rate=config.sampling_rate, steps=config.steps
    )
    for rows in batches:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
        optimizer.step()
    return lambda inputs: layer.eval()(torch.from_numpy(inputs).flatten(1)).detach().numpy()
