"""A module of your own: `--config model=examples.convnet:ConvNet`. See docs/reference/models.md."""

import torch
from torch import nn


class ConvNet(nn.Module):
    def __init__(self, feature_dim, num_outputs, subsampling, hidden_dim, num_hidden_layers):
        super().__init__()
        self.subsampling = subsampling
        self.front = nn.Conv1d(feature_dim, hidden_dim, 7, stride=subsampling, padding=3)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.Conv1d(hidden_dim, hidden_dim, 3, padding="same", dilation=1 + depth // 2),
                nn.ReLU(),
                nn.BatchNorm1d(hidden_dim),
                nn.Dropout(0.1),
            )
            for depth in range(num_hidden_layers)
        )
        self.output = nn.Linear(hidden_dim, num_outputs)

    def forward(self, features, lengths):
        hidden = self.front(features.transpose(1, 2)).relu()
        times = torch.arange(hidden.shape[2], device=hidden.device)
        speech = (times * self.subsampling < lengths[:, None]).unsqueeze(1)
        for block in self.blocks:
            hidden = hidden + block(hidden * speech)
        return self.output(hidden.transpose(1, 2))
