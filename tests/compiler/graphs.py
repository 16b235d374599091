"""Random small programs in stock code, and a back end that runs the pass without Inductor's minutes."""

import random

import torch
import torch.nn.functional as F

from convops.compiler import rewrite
from convops.testing.compare import assert_near, tensors_in

ACTIVATIONS = [
    *("F.relu(y)", "y.relu_()", "F.relu(y, True)", "F.relu6(y)", "F.hardtanh(y, 0.0, 6.0, inplace=True)"),
    *(
        "F.hardtanh(y)",
        "F.leaky_relu(y, 0.2)",
        "F.leaky_relu(y, -0.5)",
        "F.silu(y)",
        "F.silu(y, inplace=True)",
    ),
    *(
        "F.gelu(y)",
        "F.gelu(y, approximate='tanh')",
        "y.sigmoid()",
        "torch.tanh(y)",
        "F.hardswish(y)",
        "F.elu(y)",
        "F.elu(y, 0.5)",
    ),
]


class Rewriting:
    def __init__(self, stock=True, freezing=False):
        self.stock, self.freezing, self.graphs, self.report = stock, freezing, 0, []

    def __call__(self, module, inputs):
        self.graphs += 1
        for graph in module.modules():
            self.report += rewrite.rewrite(graph.graph, self.stock, self.freezing)
            graph.recompile()
        return torch._dynamo.lookup_backend("aot_eager")(module, inputs)

    @property
    def absorbed(self):
        """For each convolution that went to our kernel, what it took with it."""
        return [entry.absorbed for entry in self.report if entry.route == "ours"]


def _results(function, tensors, training, dtype=None):
    leaves = [
        torch.empty_strided(t.shape, t.stride(), dtype=dtype or t.dtype, device=t.device).copy_(t)
        for t in tensors
    ]
    with torch.set_grad_enabled(training):
        outputs = tensors_in(function(*(t.requires_grad_(training) for t in leaves)))
        if not training:
            return outputs, []
        loss = sum((t * torch.arange(t.numel(), device=t.device).cos().view(t.shape)).sum() for t in outputs)
        return outputs, torch.autograd.grad(loss, leaves, materialize_grads=True)


def _order(tensor):
    return sorted((dim for dim in range(tensor.dim()) if tensor.shape[dim] > 1), key=tensor.stride)


def assert_as_eager(compiled, function, tensors, training=True, limit=1e-4):
    """Values and gradients as in float64, and the outputs' dimensions in eager's order."""
    outputs, gradients = _results(compiled, tensors, training)
    for got, eager in zip(outputs, _results(function, tensors, False)[0], strict=True):
        assert (got.dtype, _order(got)) == (eager.dtype, _order(eager))
    exact, exact_gradients = _results(function, [t.cpu() for t in tensors], training, torch.float64)
    for got, wanted in zip(outputs, exact, strict=True):
        assert_near(got, wanted, limit)
    if training:
        assert_near(*(torch.cat([g.flatten() for g in gs]) for gs in (gradients, exact_gradients)), limit)


class Program:
    """Grown a line at a time. Each is run as it is drawn, and kept if eager takes it, backward too."""

    RANKS = (1, 1, 1, 2, 2, 3)
    CHANCES = (
        *(("pad", 0.4), ("convolution", 1), ("crop", 0.4), ("norm", 0.4)),
        *(("residual", 0.3), ("activation", 0.7), ("other", 0.5)),
    )

    def __init__(self, seed, module="F"):
        self.draw, self.generator = random.Random(seed), torch.Generator().manual_seed(seed)
        self.module, self.lines, self.kept = module, ["y = t[0] * 1"], 0
        self.rank, self.channels = self.draw.choice(self.RANKS), self.draw.choice([2, 3, 4])
        sizes = [self.draw.randint(4, 7) for _ in range(self.rank)]
        x = torch.randn(self.draw.choice([1, 2]), *sizes, self.channels, generator=self.generator).movedim(
            -1, 1
        )
        self.tensors = [self.draw.choice([x, x, x.contiguous()])]
        for _ in range(self.draw.randint(1, 3)):
            for step, chance in self.CHANCES:
                if self.draw.random() < chance:
                    self._add(getattr(self, step)())
                if self.draw.random() < 0.15:
                    self._add(self.draw.choice([self.keep, self.keep, self.disturb])())
        self._add(self.draw.choice(["y = y.view(-1)", "y = y.movedim(1, -1).view(-1)", "y = y.mT", "pass"]))

    def __str__(self):
        returned = ", ".join(["y", *(f"k{i}" for i in range(0, self.kept, 2))])
        return "\n    ".join(["def program(*t):", *self.lines, f"return {returned}"])

    @property
    def function(self):
        import convops

        namespace = {"torch": torch, "F": F, "convops": convops}
        exec(str(self), namespace)
        return namespace["program"]

    def _add(self, line):
        self.lines.append(line)
        try:
            assert _results(self.function, self.tensors, True)[0][0].numel() > 1
        except (RuntimeError, AssertionError):
            self.lines.pop()

    def new(self, *shape):
        self.tensors.append(torch.randn(shape, generator=self.generator))
        return f"t[{len(self.tensors) - 1}]"

    def pad(self):
        amounts = [
            self.draw.choice([0, 1, 2, 3, 1, 2, -1]) for _ in range(2 * self.draw.randint(1, self.rank))
        ]
        return f"y = F.pad(y, {amounts}, 'constant', {self.draw.choice([None, None, 0.0, 1.0])})"

    def convolution(self):
        pick, c = self.draw.choice, self.channels
        groups, kind = pick([c, c, c, 1]), pick(["", "", "", "_transpose"])
        weight = self.new(c, c // groups, *(self.draw.randint(1, 4) for _ in range(self.rank)))
        padding = pick([0, 1, 2] if kind else [0, 1, 3, "same", "valid"])
        steps = f"{1 if padding == 'same' else pick([1, 1, 2])}, {padding!r}, dilation={pick([1, 1, 2])}"
        bias = pick([None, self.new(c)])
        return f"y = {self.module}.conv{kind}{self.rank}d(y, {weight} / 2, {bias}, {steps}, groups={groups})"

    def crop(self):
        index = [
            "..., :-1",
            "..., 1:",
            "..., :y.shape[-1] - 2",
            ":, :, -3:",
            "..., :99",
            "..., ::2",
            ":, :, 1:-1",
        ]
        return f"y = y[{self.draw.choice(index)}]"

    def norm(self):
        c, ones = self.channels, [1] * self.rank
        statistics = f"{self.new(c)}.detach() * 0, {self.new(c)}.detach().exp()"
        return self.draw.choice(
            [
                f"y = F.batch_norm(y, {statistics.replace(' * 0', '')}, {self.new(c)}, {self.new(c)})",
                f"y = F.batch_norm(y, {statistics}, eps=0.5)",
                f"y = y * {self.new(1, c, *ones)} + {self.new(c, *ones)}",
            ]
        )

    @property
    def value(self):
        with torch.no_grad():
            return tensors_in(self.function(*self.tensors))[0]

    def operand(self):
        return self.draw.choice([self.new(*self.value.shape), "y", *(f"k{i}" for i in range(self.kept))])

    def residual(self):
        other = self.operand()
        return self.draw.choice(["y = y + {}", "y += {}", "y = {} + y", "y = y.add({}, alpha=2)"]).format(
            other
        )

    def activation(self):
        return f"y = {self.draw.choice(ACTIVATIONS)}"

    def other(self):
        c = self.channels
        return self.draw.choice(
            [
                f"y = F.linear(y.movedim(1, -1), {self.new(c, c)}).movedim(-1, 1)",
                "y = (y.transpose(1, 2) * 0.5).transpose(1, 2)",
                "y = y.mT.contiguous().mT",
                "y = y.view(-1).view(y.shape)",
                "y = y * y.sigmoid()",
            ]
        )

    def keep(self):
        self.kept += 1
        return f"k{self.kept - 1} = y"

    def disturb(self):
        return f"{self.draw.choice(['y', *(f'k{i}' for i in range(self.kept))])}[:, :1].mul_(0.5)"


class GatedProgram(Program):
    """Causal filters between gates, on tokens that are now (B, C, L) and now (B, L, C)."""

    RANKS = (1,)
    CHANCES = (
        *(("turn", 0.3), ("keep", 0.6), ("gate", 0.8), ("cast", 0.2), ("convolution", 1), ("norm", 0.1)),
        *(
            ("turn", 0.3),
            ("activation", 0.4),
            ("cast", 0.2),
            ("gate", 0.7),
            ("residual", 0.5),
            ("other", 0.2),
        ),
    )
    is_turned = False

    def turn(self):
        self.is_turned = not self.is_turned
        return f"y = y.{self.draw.choice(['mT', 'transpose(-1, 1)', 'permute(0, 2, 1)', 'movedim(1, 2)'])}"

    def cast(self):
        return f"y = y.{self.draw.choice(['to(y.dtype)', 'type_as(t[0])', 'to(y.dtype, copy=True)'])}"

    def operand(self):
        """Mostly one that lies as the first tensor does."""
        if self.draw.random() < 0.3:
            return super().operand()
        name = self.new(*self.tensors[0].shape)
        self.tensors[-1] = torch.empty_like(self.tensors[0]).copy_(self.tensors[-1])
        return name + ".mT" * self.is_turned

    def gate(self):
        return self.draw.choice(["y = y * {}", "y = {} * y", "y = torch.mul(y, {})", "y *= {}"]).format(
            self.operand()
        )

    def convolution(self):
        if self.is_turned:
            self._add(self.turn())
        c, taps, dilation = self.channels, self.draw.randint(1, 4), self.draw.choice([1, 1, 2])
        span, length = dilation * (taps - 1), self.value.shape[2]
        bias = self.draw.choice([None, self.new(c)])
        rest = f"{self.new(c, 1, taps)}, {bias}, dilation={dilation}, groups={c}"
        return f"y = {self.module}." + self.draw.choice(
            [
                *[
                    f"conv1d(F.pad(y, ({span}, 0)), {rest})",
                    f"conv1d(y, {rest}, padding={span})[..., :{length}]",
                ]
                * 2,
                f"conv1d(y, {rest}, padding={span})[..., -{length}:]",
            ]
        )
