"""A golden for training the GPT on the packaged text."""

import itertools

import torch
from torch import nn

import goldens
from goldens.pipelines import get_dataloader
from suite.tasks import TINY_CONFIG, tiny_gpt

STEPS, WARM_UP = 20, 4


class GPTTrainingLoop(goldens.TrainingCase, dtypes=[torch.float32, torch.float16]):
    def model(self):
        return tiny_gpt()

    def loop(self, model):
        device = self.lane.device
        optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, betas=(0.9, 0.95), weight_decay=0.1)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, (step + 1) / WARM_UP))
        scaler = torch.amp.GradScaler(self.lane.device_type, enabled=self.lane.precision == "fp16")
        for tokens, targets in itertools.islice(get_dataloader(seq_len=TINY_CONFIG.seq_len, bsz=4), STEPS):
            loss = model(tokens.to(device), targets=targets.to(device))
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
            schedule.step()
            optimizer.zero_grad()
            yield {"loss": loss}
