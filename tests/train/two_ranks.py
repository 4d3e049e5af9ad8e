"""Checks that each of two ranks runs. As a script, the ranks share one GPU through Gloo."""

import copy
import math
from functools import partial

import torch
import torch.distributed as dist
from torch import nn

import qnet
from qnet.config import Config, DistillConfig
from qnet.nn import QConv2d
from qnet.train.distillation import Teacher
from qnet.train.ranks import Ranks, join_ranks
from qnet.train.step import GraphedStep, Step

assert_same = partial(torch.testing.assert_close, rtol=0, atol=0)
CASES = [  # the optimizer, that of binary weights, and the precision
    ("sgd", "sgd", "fp16"),
    ("adamw", "muon", "fp32"),
    ("nadam", "bop", "fp16"),
    ("muon", "adam", "bf16"),
]


class Network(nn.Module):
    def __init__(self, bits):
        super().__init__()
        self.stem, self.norm = nn.Conv2d(3, 32, 1), nn.BatchNorm2d(32)
        self.conv, self.head = QConv2d(32, 32, 3, act_bits=bits, bias=False), nn.Linear(32, 3)
        self.unused, self.sometimes = nn.Parameter(torch.ones(3)), nn.Linear(32, 3)
        self.register_buffer("mean", torch.zeros(()))
        self.branches = self.has_average = False

    def forward(self, x):
        if self.has_average:
            x = x - self.mean.lerp_(x.mean(), 0.5)
        y = self.conv(self.norm(self.stem(x))).flatten(1) / 16
        return self.head(y) + self.sometimes(y) if self.branches else self.head(y)


class LinearTeacher(Teacher):
    def __init__(self):
        nn.Module.__init__(self)
        self.model, self.config = nn.Linear(27, 3), DistillConfig()

    def forward(self, x):
        return self.model(x.flatten(1))


def step_of(model, ranks, case, accumulate):
    name, binary, precision = case
    optimizer = {"name": name, "weight_decay": 0.1, "binary": {"name": binary}}
    train = {"precision": precision, "accumulate": accumulate, "clip_norm": 1}
    torch.manual_seed(2)
    model = copy.deepcopy(model).to(ranks.device, memory_format=torch.channels_last)
    step = Step(model, Config(optimizer=optimizer, train=train), ranks, LinearTeacher())
    if step.optimizers.loss_scale is not None:
        step.optimizers.loss_scale.value.fill_(64)
    return step


def batches(ranks, count=8):
    torch.manual_seed(3)
    x, labels = torch.randn(count, 16, 3, 3, 3), torch.randint(3, (count, 16))
    return zip(x.to(ranks.device), labels.to(ranks.device), strict=True)


def parameters(step):
    return {name: value.detach().cpu() for name, value in step.model.named_parameters()}


def check_against_one_rank(ranks, case):
    """Two ranks take the step that one takes on both halves, though only one uses a layer."""
    torch.manual_seed(0)
    alone = step_of(Network(bits=1), Ranks(ranks.device), case, accumulate=2)
    torch.manual_seed(ranks.rank)  # The first rank's weights are everyone's.
    step = step_of(Network(bits=1), ranks, case, accumulate=1)
    alone.model.register_forward_hook(lambda m, *_: setattr(m, "branches", not m.branches))
    step.model.branches = ranks.rank == 1
    for x, labels in batches(ranks, 4):
        assert_same(step(x.chunk(2)[ranks.rank], labels.chunk(2)[ranks.rank]), alone(x, labels))
    assert_same(parameters(step), parameters(alone))
    assert step.model.unused.tolist() == [1, 1, 1]


def check_that_ranks_stay_alike(ranks, case, wrap=lambda step: step):
    """With calibration, a buffer that the step depends on, and an overflow on one rank."""
    torch.manual_seed(0)
    run = wrap(step := step_of(Network(bits=4), ranks, case, accumulate=2))
    step.model.branches, step.model.has_average = ranks.rank == 1, True
    factor = torch.ones((), device=ranks.device)
    step.model.head.bias.register_hook(lambda grad: grad * factor)
    for number, (x, labels) in enumerate(batches(ranks)):
        overflows = case[2] == "fp16" and number == 6
        factor.fill_(math.inf if overflows and ranks.rank == 1 else 1)
        before = step.model.head.weight.detach().clone()
        run(x.chunk(2)[ranks.rank] * (1 + ranks.rank), labels.chunk(2)[ranks.rank])
        assert torch.equal(step.model.head.weight, before) == overflows
    assert_same(*ranks.gather((parameters(step), step.model.mean.cpu())))
    return run, parameters(step)


def check_eager_steps(device):
    ranks = join_ranks(device)
    for case in CASES:
        check_against_one_rank(ranks, case)
        check_that_ranks_stay_alike(ranks, case)


def check_replayed_steps():
    ranks = join_ranks("cuda")
    for case in CASES:
        graphed, result = check_that_ranks_stay_alike(ranks, case, GraphedStep)
        assert graphed.is_replaying
        assert_same(result, check_that_ranks_stay_alike(ranks, case)[1])

    step = step_of(Network(bits=1), ranks, CASES[1], accumulate=1)
    if ranks.rank == 1:
        step.model.register_forward_hook(lambda _, __, scores: scores / scores.std().item())
    graphed = GraphedStep(step)
    for batch in batches(ranks, 22):
        graphed(*batch)
    assert "waits for the GPU" in graphed.obstacle
    assert_same(*ranks.gather(parameters(step)))


def check_replayed_runs():
    options = ["model.depth=8", "model.width=0.5", "train.epochs=1", "run.device=cuda"]
    options += ["train.precision=fp16"]
    replayed, eager = (
        qnet.fit("digits", overrides=[*options, f"train.cuda_graph={graph}"]).model.state_dict()
        for graph in ("true", "false")
    )
    assert_same(replayed, eager)


if __name__ == "__main__":
    torch.backends.cudnn.deterministic = True
    dist.init_process_group("gloo")
    check_eager_steps("cuda")
    check_replayed_steps()
    check_replayed_runs()
