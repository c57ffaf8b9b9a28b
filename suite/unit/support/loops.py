"""One training loop with many switches: its bugs, and the forms of it that compute the same.

The tests use them with one seed, and benchmarks/accuracy/training.py with many.
"""

import io
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import goldens

VOCABULARY, WIDTH, BATCH, LENGTH, PADDING = 24, 16, 8, 7, 0
RESUME_AT = 3


class Tagger(nn.Module):
    def __init__(self, recipe):
        super().__init__()
        self.recipe = recipe
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.norm = nn.LayerNorm(WIDTH, eps=1e-3 if recipe.bug == "a norm's epsilon" else 1e-5)
        self.mixer = Mixer(recipe)
        self.head = nn.Linear(WIDTH, VOCABULARY)
        self.average = nn.Parameter(torch.zeros(VOCABULARY, WIDTH), requires_grad=False)

    def forward(self, tokens):
        x = self.embedding(tokens)
        mixed = checkpoint(self.mixer, x, use_reentrant=False) if self.recipe.checkpointing else self.mixer(x)
        return self.head(self.norm(x + mixed))


class Mixer(nn.Module):
    def __init__(self, recipe):
        super().__init__()
        self.detaches = recipe.bug == "a stray detach"
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)
        self.dropout = nn.Dropout(recipe.dropout)

    def forward(self, x):
        context = x.cumsum(1) / LENGTH
        return self.dropout(self.down(F.gelu(self.up(x + (context.detach() if self.detaches else context)))))


class HandWrittenAdamW(torch.optim.Optimizer):
    """It has other names for its state than torch's."""

    def __init__(self, groups, corrects_bias, **settings):
        super().__init__(groups, {"eps": 1e-8, **settings})
        self.corrects_bias = corrects_bias

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                state = self.state[weight]
                first, second = group["betas"]
                count = state["count"] = state.get("count", 0) + 1
                mean = state["m"] = first * state.get("m", 0) + (1 - first) * weight.grad
                square = state["v"] = second * state.get("v", 0) + (1 - second) * weight.grad.square()
                if self.corrects_bias:
                    mean, square = mean / (1 - first**count), square / (1 - second**count)
                weight -= group["lr"] * (mean / (square.sqrt() + group["eps"]) + group["weight_decay"] * weight)


@dataclass(frozen=True)
class Recipe:
    bug: str = ""
    steps: int = 6
    micro_batches: int = 2
    clip: float = 0.5
    dropout: float = 0.0
    optimiser: str = "plain"
    resumes: bool = False
    checkpointing: bool = False
    own_autocast: bool = False
    scale: float = 2.0**10

    def case(self, name="Loop", **options):
        return goldens.Case(name, lambda: Tagger(self), loop=self.loop, own_autocast=self.own_autocast, **options)

    def test_class(self, name, module, **options):
        """The same as a TrainingCase, for a variable of this name in `module`."""
        methods = {"model": lambda _: Tagger(self), "loop": lambda case, model: self.loop(model, case.lane)}
        return type(name, (goldens.TrainingCase,), methods | {"__module__": module}, **options)

    def loop(self, model, lane):
        bug, batches = self.bug, _batches(self.steps).to(lane.device)
        optimizer, schedule, scaler = self._start(model, lane)
        for step in range(self.steps):
            if self.resumes and step == RESUME_AT:
                model, optimizer, schedule, scaler = self._resumed(model, optimizer, schedule, scaler, lane)
            index = step - RESUME_AT if bug == "the data restarts on resume" and step >= RESUME_AT else step
            batch = batches[1 if bug == "a repeated batch" and step == 2 else index]
            if bug == "the last rows are dropped":
                batch = batch[:-2]
            loss = self._accumulate(model, batch, optimizer, schedule, scaler, lane)
            if bug != "clipping before unscaling":
                scaler.unscale_(optimizer)
            if bug == "clipping by value":
                nn.utils.clip_grad_value_(model.parameters(), self.clip)
            elif bug not in ("no clipping", "clipping each micro-batch"):
                nn.utils.clip_grad_norm_(model.parameters(), self.clip)
            scaler.step(optimizer)
            scaler.update()
            schedule.step()
            if bug != "no zero_grad":
                optimizer.zero_grad()
            if bug != "a moving average on each micro-batch":
                self._average(model)
            yield {"loss": loss}
            if step == 1:
                model.eval()
                with torch.no_grad():
                    model(batches[-1][:, :-1])
                model.train(bug != "left in eval mode")

    def _accumulate(self, model, batch, optimizer, schedule, scaler, lane):
        bug, total = self.bug, 0.0
        ignored = -100 if bug == "padding counts in the loss" else PADDING
        tokens = (batch[:, 1:] != ignored).sum() / lane.ranks
        share = batch.chunk(lane.ranks)[0 if bug == "every rank takes the same rows" else lane.rank]
        for index, rows in enumerate(share.chunk(self.micro_batches)):
            if index and bug == "zero_grad between micro-batches":
                optimizer.zero_grad()
            if index and bug == "the schedule steps on each micro-batch":
                schedule.step()
            targets = rows[:, :-1] if bug == "labels are not shifted" else rows[:, 1:]
            mixed = self.own_autocast and lane.half and bug != "autocast is off"
            with torch.autocast(lane.device_type, lane.dtype, enabled=mixed):
                logits = model(rows[:, :-1])
                summed = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=ignored, reduction="sum")
            loss = summed / tokens
            if bug in ("a mean of means", "the loss is not divided by the micro-batches"):
                loss = summed / (targets != ignored).sum() / (self.micro_batches if bug == "a mean of means" else 1)
            scaler.scale(loss).backward()
            if bug == "clipping each micro-batch":
                nn.utils.clip_grad_norm_(model.parameters(), self.clip)
            if bug == "a moving average on each micro-batch":
                self._average(model)
            total += loss.detach()
        return total

    @torch.no_grad()
    def _average(self, model):
        model = getattr(model, "module", model)
        model.average.lerp_(model.head.weight, 0.2 if self.bug == "a moving average's decay" else 0.1)

    def _start(self, model, lane):
        bug = self.bug
        left_out = "head.bias" if bug == "a weight is left out of the optimiser" else None
        weights = {name: p for name, p in model.named_parameters() if p.requires_grad and name != left_out}
        decayed = [name for name, p in weights.items() if p.dim() > 1 or (bug == "decay on norms" and "norm" in name)]
        groups = [
            {"params": [weights[name] for name in decayed], "weight_decay": 0.1},
            {"params": [p for name, p in weights.items() if name not in decayed], "weight_decay": 0.0},
        ]
        settings = {"lr": 0.01, "betas": (0.9, 0.999 if bug == "beta2" else 0.95)}
        if self.optimiser == "hand-written" or bug == "no bias correction":
            optimizer = HandWrittenAdamW(groups, bug != "no bias correction", **settings)
        else:
            kernels = {"fused": True} if self.optimiser == "fused" else {"foreach": self.optimiser == "foreach"}
            optimizer = torch.optim.AdamW(groups, **kernels, **settings)
        shift = 2 if bug == "a schedule off by one" else 1

        def factor(step):
            return min((step + shift) / 3, (1 + math.cos(math.pi * (step + shift - 3) / self.steps)) / 2)

        scaler = torch.amp.GradScaler(lane.device_type, self.scale, enabled=lane.precision == "fp16")
        return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, factor), scaler

    def _resumed(self, model, optimizer, schedule, scaler, lane):
        """Save everything, build it all afresh, and load it."""
        bug, file = self.bug, io.BytesIO()
        torch.save([part.state_dict() for part in (model, optimizer, schedule, scaler)], file)
        random_state = torch.get_rng_state()
        file.seek(0)
        weights, moments, progress, scale = torch.load(file)
        model = Tagger(self).to(lane.device)
        if bug != "the weights are lost on resume":
            model.load_state_dict(weights)
        optimizer, schedule, scaler = self._start(model, lane)
        if bug == "the optimiser's state is lost on resume":
            moments["state"] = {}
        if bug == "the step count is lost on resume":
            for state in moments["state"].values():
                state["step"].zero_()
        optimizer.load_state_dict(moments)
        if bug != "the schedule is lost on resume":
            schedule.load_state_dict(progress)
        scaler.load_state_dict(scale)
        if bug != "the random state is lost on resume":
            torch.set_rng_state(random_state)
        return model, optimizer, schedule, scaler


def _batches(steps):
    """Rows get shorter down a batch, so that its micro-batches hold different numbers of tokens."""
    tokens = torch.randint(1, VOCABULARY, (steps, BATCH, LENGTH))
    return tokens.masked_fill(torch.arange(LENGTH) >= LENGTH - torch.arange(BATCH)[:, None] // 2, PADDING)


PLAIN = Recipe()
UNCLIPPED, WITH_DROPOUT, OWN_AUTOCAST = Recipe(clip=1e3), Recipe(dropout=0.2), Recipe(own_autocast=True)


class Bug(NamedTuple):
    """Where a bug first acts, the right loop that it is held to, and the lane that it is looked for in."""

    step: int
    stage: str
    right: Recipe = PLAIN
    dtype: torch.dtype = torch.float32
    culprit: str | None = None


BUGS = {
    "a repeated batch": Bug(2, "data"),
    "the last rows are dropped": Bug(0, "data"),
    "the data restarts on resume": Bug(RESUME_AT, "data"),
    "a norm's epsilon": Bug(0, "forward", culprit="norm"),
    "left in eval mode": Bug(2, "forward", WITH_DROPOUT),
    "the random state is lost on resume": Bug(RESUME_AT, "forward", WITH_DROPOUT),
    "autocast is off": Bug(0, "forward", OWN_AUTOCAST, torch.bfloat16),
    "a stray detach": Bug(0, "backward", culprit="mixer"),
    "labels are not shifted": Bug(0, "backward"),
    "padding counts in the loss": Bug(0, "backward"),
    "a mean of means": Bug(0, "gradients"),
    "the loss is not divided by the micro-batches": Bug(0, "gradients", UNCLIPPED),
    "clipping before unscaling": Bug(0, "gradients", dtype=torch.float16),
    "no clipping": Bug(0, "gradients"),
    "clipping by value": Bug(0, "gradients"),
    "clipping each micro-batch": Bug(0, "gradients"),
    "no zero_grad": Bug(1, "gradients"),
    "zero_grad between micro-batches": Bug(0, "gradients"),
    "a weight is left out of the optimiser": Bug(0, "gradients"),
    "decay on norms": Bug(0, "hyperparameters"),
    "beta2": Bug(0, "hyperparameters"),
    "a schedule off by one": Bug(0, "hyperparameters"),
    "the schedule steps on each micro-batch": Bug(0, "hyperparameters"),
    # The optimiser's own state still holds the right rate for the first step after the resume.
    "the schedule is lost on resume": Bug(RESUME_AT + 1, "hyperparameters"),
    "no bias correction": Bug(0, "update"),
    "the optimiser's state is lost on resume": Bug(RESUME_AT, "update"),
    "the step count is lost on resume": Bug(RESUME_AT, "update"),
    "a moving average on each micro-batch": Bug(0, "after step"),
    "a moving average's decay": Bug(0, "after step"),
    "the weights are lost on resume": Bug(RESUME_AT - 1, "after step"),
}

EQUAL_FORMS = {
    "foreach": Recipe(optimiser="foreach"),
    "fused": Recipe(optimiser="fused"),
    "hand-written": Recipe(optimiser="hand-written"),
    "resumed": Recipe(resumes=True),
    "one large batch": Recipe(micro_batches=1),
    "four micro-batches": Recipe(micro_batches=4),
    "checkpointing": Recipe(checkpointing=True),
}


def with_bug(name):
    return replace(BUGS[name].right, bug=name, resumes="resume" in name)
