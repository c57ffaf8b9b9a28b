"""Cases with and without planted faults. They live apart from the tests, since the ranks import them."""

import os
import weakref
from contextlib import ExitStack
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

import goldens
from goldens.distributed import DDP, FSDP2, TensorParallel
from goldens.pipelines import TaskCase
from goldens.run.subject.weights import seed_part
from suite.tasks import NextTokenTask
from suite.unit.support.folders import WIDE
from suite.unit.support.lean import all_large
from suite.unit.support.loops import Recipe

PLAN = {"0": ColwiseParallel(), "2": RowwiseParallel()}
WHOLE_OUTPUT = ColwiseParallel(output_layouts=Replicate())


def net():
    return nn.Sequential(nn.Linear(8, 12), nn.Tanh(), nn.Linear(12, 6, bias=False))


def no_all_reduce(group, bucket):
    done = torch.futures.Future()
    done.set_result(bucket.buffer())
    return done


def summed(group, bucket):
    return dist.all_reduce(bucket.buffer(), group=group, async_op=True).get_future().then(lambda f: f.value()[0])


def in_bf16(group, bucket):
    if bucket.buffer().dtype is torch.float32:
        bucket.buffer().copy_(bucket.buffer().bfloat16())
    bucket.buffer().div_(group.size())
    return summed(group, bucket)


def right_on_rank_0_only(group, bucket):
    dist.reduce(bucket.buffer().div_(group.size()), 0, group=group)
    return no_all_reduce(group, bucket)


class AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, group, in_backward):
        ctx.group, ctx.in_backward, x = group, in_backward, x.clone()
        if not in_backward:
            dist.all_reduce(x, group=group)
        return x

    @staticmethod
    def backward(ctx, grad):
        grad = grad.contiguous().clone()
        if ctx.in_backward:
            dist.all_reduce(grad, group=ctx.group)
        return grad, None, None


def by_hand(forward=True, backward=True):
    """Plain tensors as shards, and explicit collective operations."""

    def shard(model, mesh):
        for layer, name, dim in ((model[0], "weight", 0), (model[0], "bias", 0), (model[2], "weight", 1)):
            part = getattr(layer, name).tensor_split(mesh.size(), dim)[mesh.get_local_rank()]
            setattr(layer, name, nn.Parameter(part.detach().clone()))
        if backward:
            model[0].register_forward_pre_hook(lambda _, args: AllReduce.apply(args[0], mesh.get_group(), True))
        if forward:
            model[2].register_forward_hook(lambda _, args, y: AllReduce.apply(y, mesh.get_group(), False))

    return shard


def die(model, mesh):
    if dist.get_rank() == 1:
        os._exit(7)
    dist.barrier()


def raise_on_rank_1(model, mesh):
    if dist.get_rank() == 1:
        raise ValueError("planted")
    dist.barrier()


class Base(goldens.GoldenCase, dtypes=WIDE, devices=["cpu"]):
    def model(self):
        return net()


class Net(
    Base,
    parallel=[
        DDP(),
        DDP(comm_hook=no_all_reduce, name="no_all_reduce"),
        DDP(comm_hook=summed, name="summed"),
        DDP(comm_hook=in_bf16, name="in_bf16"),
        DDP(comm_hook=right_on_rank_0_only, name="one_copy"),
        DDP(batch_dim={"x": 0}, name="unknown_input"),
        TensorParallel(PLAN),
        TensorParallel({"2": ColwiseParallel(output_layouts=Shard(-1), use_local_output=False)}, name="dtensor"),
        TensorParallel({"2": ColwiseParallel()}, name="sharded_output"),
        TensorParallel({"3": ColwiseParallel()}, name="typo"),
        TensorParallel(by_hand(), name="by_hand"),
        TensorParallel(by_hand(forward=False), name="no_forward_reduce"),
        TensorParallel(by_hand(backward=False), name="no_backward_reduce"),
        TensorParallel(die, name="dies"),
        TensorParallel(raise_on_rank_1, name="raises"),
    ],
):
    def inputs(self):
        return torch.randn(5, 8)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.spare, self.aside = net(), nn.Linear(2, 2), nn.Linear(6, 2)

    def forward(self, x, shift, scale):
        y = self.net(x.transpose(0, 1)) * scale + shift
        return {"last": y.permute(1, 2, 0), "mean": y.square().mean(), "best": y.argmax(-1), "aside": self.aside(y)}


DIMS = {"x": 1, "shift": None}


class Layouts(Base, parallel=[DDP(batch_dim=DIMS), FSDP2(["net"], batch_dim=DIMS)]):
    """The batch is the second dimension of `x`, and `shift` is as long as the batch by chance."""

    def model(self):
        return Mixed()

    def inputs(self):
        return {"x": torch.randn(3, 3, 8), "shift": torch.randn(3, 6), "scale": torch.randn(6)}


class LayoutsWithLoss(Layouts):
    def loss(self, output, inputs):
        return output["last"].sin().mean() + output["mean"]


class Changed(Layouts, parallel=[DDP(batch_dim=DIMS), FSDP2(batch_dim=DIMS), TensorParallel({"net.2": WHOLE_OUTPUT})]):
    def model(self):
        model = Mixed()
        model.net[1] = nn.Softsign()
        return model


class WithReference(Base, parallel=[DDP(), TensorParallel({"0.0": ColwiseParallel(), "0.2": RowwiseParallel()})]):
    def model(self):
        return nn.Sequential(net())

    def reference(self):
        return net()

    def inputs(self):
        return torch.randn(3, 8)


class Task(TaskCase, dtypes=WIDE, devices=["cpu"], parallel=[DDP()]):
    def task(self):
        task = NextTokenTask()
        task.config.train_dl.num_workers = 0
        return task

    def model(self):
        return nn.Sequential(nn.Embedding(256, 4), nn.Linear(4, 256))


class OneAtATime(Base, parallel=[FSDP2(), TensorParallel(PLAN)]):
    def setUp(self):
        gather, self.last = DTensor.full_tensor, lambda: None

        def watched(tensor):
            self.assertIsNone(self.last(), "two gathered tensors are alive")
            whole = gather(tensor).clone()
            self.last = weakref.ref(whole)
            return whole

        patch = mock.patch.object(DTensor, "full_tensor", watched)
        patch.start()
        self.addCleanup(patch.stop)

    def tearDown(self):
        self.assertIsInstance(self.last, weakref.ref)

    def inputs(self):
        return torch.randn(2, 8)


class OneAtATimeWithReference(OneAtATime):
    def reference(self):
        return net()


LAYERS = {"dropout": nn.Dropout, "batch_norm": lambda: nn.BatchNorm1d(8), "one_sample": nn.Tanh}


class Refused(Base, train=True, parallel=[DDP()], variants={name: name for name in LAYERS}):
    def model(self):
        return nn.Sequential(LAYERS[self.variant](), net())

    def inputs(self):
        return torch.randn(1 if self.variant == "one_sample" else 4, 8)


def loop_case(name, *parallel, bug=""):
    options = {"dtypes": [torch.float32, torch.float16], "devices": ["cpu"], "parallel": parallel}
    return Recipe(bug, steps=3).test_class(name, __name__, **options)


Loop = loop_case("Loop", DDP(), FSDP2(["mixer"]), DDP(comm_hook=no_all_reduce, name="no_all_reduce"))
LateSchedule = loop_case("LateSchedule", FSDP2(), bug="a schedule off by one")
Misspelt = loop_case("Misspelt", TensorParallel({"mixr": ColwiseParallel()}))
SameRows = loop_case("SameRows", DDP(), bug="every rank takes the same rows")


class Reductions(nn.Module):
    """Sums up a batch in which each row has another number of tokens."""

    def __init__(self, couples=False):
        super().__init__()
        self.embedding, self.couples = nn.Embedding(10, 10), couples

    def forward(self, tokens, labels):
        logits, counts = self.embedding(tokens), labels != -100
        losses = nn.functional.cross_entropy(logits.transpose(1, 2), labels, reduction="none")
        return {
            "ignoring": nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten()),
            "masked": (losses.square() * counts).sum() / counts.sum(),
            "selected": logits[labels > 3].square().mean(),
            "sum": losses.sum(),
            "count": counts.sum(),
            "rows": (logits - logits.mean(0) if self.couples else logits).square().mean((1, 2)),
            "mean": logits.sin().mean(),
        }


class Tokens(
    goldens.GoldenCase,
    dtypes=WIDE,
    devices=["cpu"],
    parallel=[DDP(), FSDP2(), DDP(comm_hook=no_all_reduce, name="no_all_reduce")],
):
    def model(self):
        return Reductions()

    def inputs(self):
        tokens, labels = torch.randint(10, (2, 5, 7))
        return tokens, labels.masked_fill(torch.arange(7) > torch.arange(2, 7)[:, None], -100)


class Coupled(Tokens):
    def model(self):
        return Reductions(couples=True)


class Summing(goldens.TrainingCase, dtypes=WIDE, devices=["cpu"], parallel=[DDP()]):
    """Its rows have other numbers of tokens, which its loss allows for."""

    def model(self):
        return net()

    def loop(self, model):
        optimizer, rank, ranks = torch.optim.SGD(model.parameters(), 0.1), self.lane.rank, self.lane.ranks
        counts = torch.arange(6) <= torch.arange(4)[:, None]
        average = [weight.detach().clone() for weight in model.parameters()]
        for batch in torch.randn(2, 4, 8):
            own = counts.chunk(ranks)[rank]
            rows = (model(batch.chunk(ranks)[rank]).square() * own).sum(1)
            (rows.sum() / self.divisor(own, counts)).backward()
            optimizer.step()
            optimizer.zero_grad()
            for shadow, weight in zip(average, model.parameters(), strict=True) if rank == 0 else ():
                shadow.lerp_(weight.detach(), 0.1)
            yield {"sum": rows.sum(), "rows": rows}

    def divisor(self, own, counts):
        return counts.sum() / self.lane.ranks


class MeanOfMeans(Summing):
    def divisor(self, own, counts):
        return own.sum()


class WithDropout(Summing):
    def model(self):
        return net().append(nn.Dropout(0.3))


class WithBatchNorm(Summing):
    def model(self):
        return net().append(nn.BatchNorm1d(6))


class FromMeta(goldens.GoldenCase, weights="seeded", dtypes=WIDE, devices=["cpu"], parallel=[FSDP2(["0", "2"])]):
    """On the ranks it counts as large, and making more than a rank's half of a weight raises."""

    @classmethod
    def setUpClass(cls):
        def at_most_half(part, first, shape, name, seed):
            made[name] = made.get(name, 0) + len(part)
            assert shape.numel() // 2 >= made[name], f"a rank made more than its half of {name}"
            seed_part(part, first, shape, name, seed)

        made = cls.made = {}
        stack = ExitStack()
        cls.addClassCleanup(stack.close)
        stack.enter_context(all_large())
        stack.enter_context(mock.patch("goldens.run.lean.sources.seed_part", at_most_half))

    def model(self):
        getattr(self, "made", {}).clear()
        with torch.device("meta"):
            return net()

    def inputs(self):
        return torch.randn(5, 8)

    def outputs(self, output, inputs):
        assert not dist.is_initialized() or self.made == {"0.weight": 48, "2.weight": 36}
        return output
