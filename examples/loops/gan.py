"""A GAN: two models, two optimizers, gradients that go through one model into the other, and a penalty."""

import torch
from torch import nn
from torch.nn.functional import softplus

import lastuse

torch.manual_seed(0)
generator = nn.Sequential(nn.Linear(8, 512), nn.ReLU(), nn.Linear(512, 2))
critic = nn.Sequential(nn.utils.spectral_norm(nn.Linear(2, 512)), nn.LeakyReLU(0.2), nn.Linear(512, 1))
lastuse.apply(nn.ModuleList([generator, critic]), train=True, budget="1MiB")

for_generator, for_critic = (torch.optim.SGD(model.parameters(), 0.01) for model in (generator, critic))
figures = []
for _ in range(3):
    real, fake = torch.randn(1024, 2) + 3, generator(torch.randn(1024, 8))

    for_critic.zero_grad()
    critic_loss = softplus(-critic(real)).mean() + softplus(critic(fake.detach())).mean()
    few = real[:64].requires_grad_()  # a double backward takes eager's memory
    (slope,) = torch.autograd.grad(critic(few).sum(), few, create_graph=True)
    critic_loss = critic_loss + slope.square().sum(1).mean()
    critic_loss.backward()
    for_critic.step()

    for_generator.zero_grad()
    generator_loss = softplus(-critic(fake)).mean()
    generator_loss.backward()
    for_generator.step()
    figures.append((critic_loss.item(), generator_loss.item()))
print(figures)
