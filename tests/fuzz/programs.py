"""Random small programs around convolutions, as source text with the tensors that they take."""

import contextlib
import random
import re

import torch
import torch.nn.functional as F

import convops

ACTIVATIONS = (
    *("F.relu(y)", "y.relu_()", "F.relu(y, True)", "F.relu6(y)", "F.hardtanh(y, 0.0, 6.0, inplace=True)"),
    *("F.hardtanh(y)", "F.leaky_relu(y, 0.2)", "F.leaky_relu(y, -0.5)", "F.leaky_relu(y, 0.1, True)"),
    *("F.silu(y)", "F.silu(y, inplace=True)", "F.gelu(y)", "F.gelu(y, approximate='tanh')"),
    *("y.sigmoid()", "torch.tanh(y)", "F.hardswish(y)", "F.elu(y)", "F.elu(y, 0.5)"),
)
# Whether each of these is new memory depends on strides or on dtypes.
COPIES = (
    *["y.contiguous()"] * 4,
    *("y.clone()", "y.mT.contiguous().mT", "y.flatten(1).view(y.shape)", "y.reshape(-1).view(y.shape)"),
    *("y.to(y.dtype)", "y.type_as(t[0])", "y.to(y.dtype, copy=True)", "y.double().to(y.dtype)", "y[...]"),
)
WRITES = (
    *(
        "{0}.sigmoid_()",
        "{0}[:, :1].mul_(0.5)",
        "{0}[..., 1] = 2",
        "{0}[0] -= 1",
        "F.relu({0}, inplace=True)",
    ),
    *("torch.clamp_(min={1}, input={0})", "torch.clamp_(max={1}, input={0})", "torch.tanh({1}, out={0})"),
    *("{0}.detach().neg_()", "torch._foreach_add_([{0}], 1.0)", "{0}.unsqueeze_(0).squeeze_(0)"),
    "torch.ops.aten.fill_(self={0}[:, 0], value=3)",
)
CROPS = (
    *(
        "..., :-1",
        "..., 1:",
        "..., :y.shape[-1] - 2",
        ":, :, -3:",
        "..., :99",
        "..., ::2",
        ":, :, 1:-1",
        ":1",
    ),
)
_ARGUMENT = re.compile(r"\bt\[(\d+)\]")


class Program:
    """Grown a line at a time. Each is run as it is drawn, and kept if eager mode takes it, backward too.

    `y` is the running value, `k0`, `k1`... are earlier ones, and `t` are the arguments.
    """

    RANKS, CHANNELS = (1, 1, 1, 2, 2, 3), (2, 3, 4, 4)
    CHANCES = (
        *(("pad", 0.4), ("convolution", 1), ("crop", 0.4), ("copy", 0.15), ("norm", 0.4)),
        *(("residual", 0.3), ("activation", 0.7), ("other", 0.4)),
    )

    def __init__(self, seed):
        self.draw, self.generator = random.Random(seed), torch.Generator().manual_seed(seed)
        pick = self.draw.choice
        self.mode = pick(["training", "training", "inference", "inference", "frozen"])
        self.dtype, self.autocast = pick(
            [(torch.float32, None)] * 5
            + [(torch.float16, None), (torch.bfloat16, None), (torch.float32, torch.bfloat16)]
        )
        self.module, self.is_dynamic = pick(["F", "F", "convops"]), self.draw.random() < 0.05
        self.is_forced = self.module == "F" and self.draw.random() < 0.3  # so that small layers are ours too
        self.rank, self.channels = pick(self.RANKS), pick(self.CHANNELS)
        self.lines, self.kept, self.returned, self.tensors, self.trained = [], [], [], [], []
        self.new(pick([1, 2, 2]), self.channels, *(self.length() for _ in range(self.rank)))
        if self.draw.random() < 0.5:
            self.tensors[0] = self.tensors[0].movedim(1, -1).contiguous().movedim(-1, 1)
        self.add(pick(["y = t[0]", "y = t[0] * 2", "y = t[0].clone()"]))
        for _ in range(pick([1, 1, 2, 2, 3])):
            self.sometimes("keep", 0.5)
            for step, chance in self.CHANCES:
                self.sometimes(step, chance)
                self.sometimes("keep", 0.06)
                self.sometimes("write", 0.25 if step in ("convolution", "copy") else 0.06)
        self.add(pick(["y = y.view(-1)", "y = y.movedim(1, -1).view(-1)", "y = y.mT", *["pass"] * 3]))
        used = sorted({0, *map(int, _ARGUMENT.findall(str(self)))})
        self.lines = [_ARGUMENT.sub(lambda m: f"t[{used.index(int(m[1]))}]", line) for line in self.lines]
        self.tensors, self.trained = [self.tensors[i] for i in used], [self.trained[i] for i in used]

    def __str__(self):
        returned = ", ".join(["y", *self.returned])
        return "\n    ".join(["def program(*t):", *self.lines, f"return {returned},"])

    @property
    def function(self):
        namespace = {"torch": torch, "F": F, "convops": convops}
        exec(str(self), namespace)
        return namespace["program"]

    @contextlib.contextmanager
    def modes(self):
        autocast = torch.autocast("cpu", self.autocast, enabled=bool(self.autocast))
        with torch.set_grad_enabled(self.mode == "training"), autocast:
            yield

    def arguments(self, dtype=None, tensors=None):
        """Leaves, and copies of them for the program, which may write those."""
        leaves = [t.to(dtype or self.dtype, copy=True) for t in tensors or self.tensors]
        for leaf, is_trained in zip(leaves, self.trained, strict=True):
            leaf.requires_grad_(is_trained and self.mode == "training")
        return leaves, [leaf.clone() for leaf in leaves]

    def length(self):
        return self.draw.randint(4, 7)

    def sometimes(self, step, chance):
        if self.draw.random() < chance:
            getattr(self, step)()

    def add(self, line):
        self.lines.append(line)
        try:
            arguments = self.arguments()[1]
            with self.modes():
                outputs = self.function(*arguments)
            assert outputs[0].numel() > 1 and all(t.isfinite().all() for t in outputs)
            if losses := [t.sum() for t in (*outputs, *arguments) if t.requires_grad]:
                sum(losses).backward()
        except (RuntimeError, ValueError, IndexError, AssertionError):
            self.lines.pop()
            return False
        self.y = outputs[0].detach()
        return True

    def new(self, *shape, is_trained=True):
        self.tensors.append(torch.randn(shape, generator=self.generator).to(self.dtype))
        self.trained.append(is_trained and self.draw.random() < 0.85)
        return f"t[{len(self.tensors) - 1}]"

    def operand(self):
        return self.draw.choice([self.new(*self.y.shape), "y", *self.kept[-2:]])

    def keep(self, value="y"):
        name = f"k{len(self.kept)}"
        if self.add(f"{name} = {value}"):
            self.kept.append(name)
            self.returned += [name] * (self.draw.random() < 0.4)

    def write(self):
        target = self.draw.choice(["y", "t[0]", *self.kept[-2:] * 2])
        self.add(self.draw.choice(WRITES).format(target, self.new(is_trained=False)))

    def copy(self):
        self.keep()
        copy = self.draw.choice(COPIES)
        if self.draw.random() < 0.5:
            self.add(f"y = {copy}")
        else:
            self.keep(copy)

    def pad(self):
        pick = self.draw.choice
        amounts = [pick([0, 1, 2, 3, 1, 2, 0, -1]) for _ in range(2 * self.draw.randint(1, self.rank))]
        self.add(f"y = F.pad(y, {amounts}, 'constant', {pick([None, None, None, 0.0, 1.0])})")

    def convolution(self):
        pick, c = self.draw.choice, self.y.shape[1]
        groups, kind = pick([c, c, c, c, 1, c // 2 if c % 2 == 0 else c]), pick(["", "", "", "_transpose"])
        outputs = pick([c, c, c, c, groups, 2 * groups])
        taps = [self.draw.randint(1, 4) for _ in range(self.rank)]
        weight = self.new(*((c, outputs // groups) if kind else (outputs, c // groups)), *taps)
        self.tensors[-1] /= 2
        padding = pick([0, 1, 2] if kind else [0, 1, 3, "same", "valid"])
        options = f"{1 if padding == 'same' else pick([1, 1, 2])}, {padding!r}, dilation={pick([1, 1, 2])}"
        if self.module == "convops":
            options += pick(["", "", ", activation='silu'", ", residual=y", ", channels_last=True"])
        bias = pick([None, self.new(outputs)])
        self.add(f"y = {self.module}.conv{kind}{self.rank}d(y, {weight}, {bias}, {options}, groups={groups})")

    def crop(self):
        self.add(f"y = y[{self.draw.choice(CROPS)}]")

    def norm(self):
        c, ones = self.y.shape[1], [1] * self.rank
        statistics = f"{self.new(c, is_trained=False)}, {self.new(c, is_trained=False)}"
        self.tensors[-1].exp_()
        lines = [
            *[f"y = F.batch_norm(y, {statistics}, {self.new(c)}, {self.new(c)})"] * 2,
            f"y = F.batch_norm(y, {statistics}, eps=0.5)",
            f"y = F.batch_norm(y, {statistics}, training=True, eps=0.5)",
            f"y = y * {self.new(1, c, *ones)} + {self.new(c, *ones)}",
            f"y *= {self.new(c, *ones)}",
        ]
        self.add(self.draw.choice(lines))

    def residual(self):
        lines = ["y = y + {}", "y += {}", "y = {} + y", "y = y.add({}, alpha=2)", "y = {}.add_(y)"]
        self.add(self.draw.choice(lines).format(self.operand()))

    def gate(self):
        lines = ["y = y * {}", "y = {} * y", "y = torch.mul(y, {})", "y *= {}"]
        self.add(self.draw.choice(lines).format(self.operand()))

    def activation(self):
        self.add(f"y = {self.draw.choice(ACTIVATIONS)}")

    def other(self):
        c = self.y.shape[1]
        lines = [
            f"y = F.linear(y.movedim(1, -1), {self.new(c, c)}).movedim(-1, 1)",
            "y = (y.transpose(1, 2) * 0.5).transpose(1, 2)",
            "y = y.view(-1).view(y.shape)",
            "y = y.as_strided(y.shape, y.stride())",
            "y = y * y.sigmoid()",
            f"y = y * {self.operand()}",
            "with torch.no_grad(): y = y.relu()",
        ]
        self.add(self.draw.choice(lines))


class GatedProgram(Program):
    """Causal filters between gates, on tokens that are now (B, C, L) and now (B, L, C)."""

    RANKS = (1,)
    CHANCES = (
        *(("turn", 0.3), ("gate", 0.7), ("cast", 0.2), ("convolution", 1), ("norm", 0.1), ("turn", 0.3)),
        *(
            ("copy", 0.2),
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
        self.add(f"y = y.{self.draw.choice(['mT', 'transpose(-1, 1)', 'permute(0, 2, 1)', 'movedim(1, 2)'])}")

    def cast(self):
        self.add(f"y = {self.draw.choice(COPIES)}")

    def operand(self):
        """Mostly one that lies as the first tensor does."""
        if self.draw.random() < 0.3:
            return super().operand()
        name = self.new(*self.tensors[0].shape)
        self.tensors[-1] = torch.empty_like(self.tensors[0]).copy_(self.tensors[-1])
        return name + ".mT" * self.is_turned

    def convolution(self):
        if self.is_turned:
            self.turn()
        (_, c, length), taps, dilation = self.y.shape, self.draw.randint(1, 4), self.draw.choice([1, 1, 2])
        span, bias = dilation * (taps - 1), self.draw.choice([None, self.new(c)])
        rest = f"{self.new(c, 1, taps)}, {bias}, dilation={dilation}, groups={c}"
        padded, full = f"conv1d(F.pad(y, ({span}, 0)), {rest})", f"conv1d(y, {rest}, padding={span})"
        calls = [
            padded,
            padded,
            f"{full}[..., :{length}]",
            f"{full}[..., :{length}]",
            f"{full}[..., -{length}:]",
        ]
        self.add(f"y = {self.module}.{self.draw.choice(calls)}")


class DenseProgram(Program):
    """With dense layers that are large enough to be worth our kernels."""

    CHANNELS = (32,)

    def length(self):
        return {1: 3000, 2: 36, 3: 10}[self.rank] + self.draw.randint(0, 3)

    def convolution(self):
        pick, taps = self.draw.choice, self.draw.choice([3, 3, 5 if self.rank < 3 else 3])
        kind, weight = pick(["", "", "", "_transpose"]), self.new(32, 32, *[taps] * self.rank)
        self.tensors[-1] /= (32 * taps**self.rank) ** 0.5
        options = f"{pick([None, self.new(32)])}, padding={pick([0, taps // 2, taps // 2])}"
        self.add(f"y = {self.module}.conv{kind}{self.rank}d(y, {weight}, {options})")


def program(seed):
    return (DenseProgram if seed % 15 == 7 else GatedProgram if seed % 3 == 2 else Program)(seed)
