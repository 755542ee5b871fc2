"""Seeded random networks, as plain descriptions that minidnn and a PyTorch twin can both build.

    plan = random_graph(seed)  # Or random_sequential(seed).
    net = plan.build("avx")
    net.compile("sgd", plan.loss_objects(), loss_weights=plan.loss_weights)
    net.train_step(*plan.batch(np.random.default_rng(0)))

Arguments are valid by construction, so a refusal by minidnn is a failure, not a redraw.
"""

import dataclasses
import math
import random

import numpy as np

import minidnn as nn

BASIC_ACTIVATIONS = ["ReLU", "ReLU", "Tanh", "Sigmoid"]
ACTIVATIONS = [
    *BASIC_ACTIVATIONS,
    *("LeakyReLU", "ReLU6", "ELU", "SELU", "GELU", "SiLU", "HardSwish", "HardSigmoid"),
    *("ScaledTanh", "Softplus", "Softsign", "Asinh"),
]
LONGEST_SIDE = {1: 41, 2: 15, 3: 7}


@dataclasses.dataclass
class Spec:
    name: str
    kind: str
    arguments: dict
    frozen: bool = False


@dataclasses.dataclass
class Plan:
    """Values are numbered: the inputs first, then the result of each use of a layer."""

    seed: int
    sequential: bool
    input_count: int
    batch_size: int
    data_format: str = "channels_last"
    shapes: list = dataclasses.field(default_factory=list)  # Of every value, channels last.
    uses: list = dataclasses.field(default_factory=list)  # (spec, the values that it reads)
    outputs: list = dataclasses.field(default_factory=list)
    losses: list = dataclasses.field(default_factory=list)  # (class name, arguments)
    loss_weights: list = dataclasses.field(default_factory=list)

    @property
    def specs(self):
        return list({spec.name: spec for spec, _ in self.uses}.values())

    def outer_shape(self, value):
        shape = self.shapes[value]
        return (shape[-1], *shape[:-1]) if self.data_format == "channels_first" else shape

    def build(self, backend, dtype="float32"):
        layers = {}
        for spec in self.specs:
            arguments = dict(spec.arguments, name=spec.name)
            if "pool" in arguments:
                arguments["pool"] = layers[arguments["pool"]]
            layers[spec.name] = getattr(nn, spec.kind)(**arguments)
            layers[spec.name].trainable = not spec.frozen
        options = {"dtype": dtype, "data_format": self.data_format}
        if self.sequential:
            row = list(layers.values())
            net = nn.Sequential(row, self.outer_shape(0), backend, self.seed, **options)
        else:
            inputs = [nn.Input(self.outer_shape(value)) for value in range(self.input_count)]
            values = list(inputs)
            for spec, reads in self.uses:
                values.append(layers[spec.name]([values[read] for read in reads]))
            net = nn.Graph(
                inputs, [values[at] for at in self.outputs], backend, self.seed, **options
            )

        # Biases of 0 and scales of 1 would hide faults.
        rng = np.random.default_rng(self.seed)
        net.set_weights(
            [
                np.float32(array + rng.uniform(-0.3, 0.3, array.shape) * (array.ndim == 1))
                for array in net.get_weights()
            ]
        )
        return net

    def loss_objects(self):
        return [getattr(nn, kind)(**arguments) for kind, arguments in self.losses]

    def batch(self, rng, size=None):
        """(a list of inputs, the targets: a list if there are several outputs)."""
        size = size or self.batch_size
        inputs = [
            rng.standard_normal((size, *self.outer_shape(value)), np.float32)
            for value in range(self.input_count)
        ]
        targets = []
        for value, (kind, _) in zip(self.outputs, self.losses, strict=True):
            *positions, channels = self.shapes[value]
            if kind in ("SoftmaxCrossEntropy", "CrossEntropy"):
                targets.append(rng.integers(channels, size=(size, *positions)))
            else:
                targets.append(rng.random((size, *self.outer_shape(value)), np.float32))
        return inputs, targets if len(targets) > 1 else targets[0]

    def __str__(self):
        lines = [f"seed {self.seed}, batch {self.batch_size}, {self.data_format}"]
        lines += [f"{at}: Input {self.shapes[at]}" for at in range(self.input_count)]
        for at, (spec, reads) in enumerate(self.uses, self.input_count):
            frozen = " frozen" * spec.frozen
            lines.append(f"{at}: {spec.name}{frozen} {spec.arguments}{reads} {self.shapes[at]}")
        return "\n".join([*lines, f"outputs {self.outputs}, {self.losses} {self.loss_weights}"])


class _Chains:
    """Grows a plan. Each method takes the number of a value and returns that of a later one."""

    def __init__(self, seed, sequential):
        self.random = random.Random(f"{sequential} {seed}")
        self.rank = 2 if sequential else self.random.choice([1, 2, 2, 2, 3])
        count = 1 if sequential else self.random.choice([1, 1, 2])
        self.plan = Plan(seed, sequential, count, self.random.choice([1, 2, 3, 5, 7, 9]))
        sides = self.per_axis(lambda: self.random.randint(4, LONGEST_SIDE[self.rank]))
        self.shapes = self.plan.shapes
        for _ in range(count):
            self.shapes.append((*sides, self.random.choice([1, 3, self.channels()])))

    def chance(self, probability):
        return self.random.random() < probability

    def channels(self, least=1):
        return self.random.choice([16, 32]) if self.chance(0.25) else self.random.randint(least, 40)

    def per_axis(self, draw):
        return tuple(draw() for _ in range(self.rank))

    def use(self, spec, *reads, shape=None):
        if shape is None:
            layer = getattr(nn, spec.kind)(**spec.arguments)
            shape = layer([nn.Input(self.shapes[read]) for read in reads]).shape
        self.plan.uses.append((spec, list(reads)))
        self.shapes.append(shape)
        return len(self.shapes) - 1

    def spec(self, kind, **arguments):
        kind = kind.replace("#", f"{self.rank}D")
        frozen = not self.plan.sequential and self.chance(0.12)
        return Spec(f"{kind}_{len(self.shapes)}", kind, arguments, frozen)

    def add(self, kind, *reads, **arguments):
        return self.use(self.spec(kind, **arguments), *reads)

    def activation(self, x):
        return self.add(
            self.random.choice(BASIC_ACTIVATIONS if self.plan.sequential else ACTIVATIONS), x
        )

    def same_conv(self, x, filters, kernel=None):
        kernel = kernel or self.random.choice([1, 3, 3, 5 if self.rank < 3 else 2])
        return self.add("Conv#", x, filters=filters, kernel_size=kernel, padding="same")

    def conv(self, x):
        *sides, channels = self.shapes[x]
        plain, groups, filters = self.plan.sequential, 1, self.channels()
        axes = [self.conv_axis(side, plain) for side in sides]
        kernel, stride, padding, dilation = zip(*axes, strict=True)
        arguments = {"stride": stride, "padding": "same" if self.chance(0.25) else padding}
        if not plain and self.chance(0.4):
            divisors = [count for count in range(1, channels + 1) if channels % count == 0]
            groups = self.random.choice([*divisors, channels])
            filters = groups * self.random.randint(1, max(40 // groups, 1))
        elif not plain and self.chance(0.15):
            arguments["connection_table"] = [
                [self.chance(0.6) or row == 0 for _ in range(filters)] for row in range(channels)
            ]
        arguments.update(dilation=dilation, groups=groups, use_bias=self.chance(0.8))
        return self.add("Conv#", x, filters=filters, kernel_size=kernel, **arguments)

    def conv_axis(self, side, plain):
        before = self.random.choice([0, 0, 1, 2])
        after = before if self.chance(0.7) else self.random.randint(0, 2)
        dilation = 1 if plain else self.random.choice([1, 1, 2, 3])
        kernel = self.random.randint(1, min((side + before + after - 1) // dilation + 1, 5))
        reach = dilation * (kernel - 1)
        if max(before, after) > reach or side <= reach - min(before, after):
            # Outputs that see little but padding would be constant, and tie.
            kernel, before, after, dilation = min(kernel, side), 0, 0, 1
        return kernel, self.random.choice([1, 1, 1, 2, 3]), (before, after), dilation

    def pool(self, x, kind=None):
        kind = kind or self.random.choice(["MaxPool#", "AvgPool#"])
        kernel = tuple(self.random.randint(1, min(side, 3)) for side in self.shapes[x][:-1])
        arguments = {
            "stride": self.per_axis(lambda: self.random.randint(1, 3))
            if self.chance(0.6)
            else None,
            "padding": tuple(self.random.randint(0, size // 2) for size in kernel),
            "ceil_mode": self.chance(0.3),
        }
        if kind == "AvgPool#":
            arguments["count_include_pad"] = self.chance(0.5)
        return self.add(kind, x, kernel_size=kernel, **arguments)

    def halve(self, x):
        return self.add("MaxPool#", x, kernel_size=2) if min(self.shapes[x][:-1]) > 1 else x

    def batch_norm(self, x):
        # With very few values per channel, the gradient is mostly rounding error.
        if self.plan.batch_size * math.prod(self.shapes[x][:-1]) < 8:
            return x
        return self.add("BatchNorm", x, momentum=self.random.choice([0.1, 0.4]))

    def usual_block(self, x):
        """The runs of layers that fast backends fuse, or have special kernels for."""
        kernel = self.random.choice([3, 3, 5]) if self.rank < 3 else 3
        padding = "same" if min(self.shapes[x][:-1]) <= kernel or self.chance(0.6) else 0
        filters = self.channels(least=16 if self.chance(0.7) else 1)
        x = self.add("Conv#", x, filters=filters, kernel_size=kernel, padding=padding)
        endings = ["relu", "relu pool", "relu pool", "pool relu"]
        endings += [] if self.plan.sequential else ["norm relu", "norm relu", "norm relu pool"]
        for word in self.random.choice(endings).split():
            steps = {"pool": self.halve, "norm": self.batch_norm}
            x = self.add("ReLU", x) if word == "relu" else steps[word](x)
        return x

    def conv_block(self, x):
        channels, x = self.shapes[x][-1], self.conv(x)
        arguments = self.plan.uses[-1][0].arguments
        # Batch norm divides out a filter of one weight, and leaves it a gradient of rounding error.
        fan_in = math.prod(arguments["kernel_size"]) * channels // arguments["groups"]
        if not self.plan.sequential and fan_in > 2 and self.chance(0.3):
            x = self.batch_norm(x)
        return self.activation(x) if self.chance(0.8) else x

    def dropout(self, x):
        return self.add("Dropout", x, rate=self.random.choice([0.1, 0.25, 0.5]))

    def rescale(self, x):
        scale = [self.random.uniform(0.5, 1.5) for _ in range(self.shapes[x][-1])]
        return self.add("Rescale", x, scale=scale if self.chance(0.5) else 0.7, offset=0.1)

    def classifier(self, x):
        flattened = self.plan.sequential or self.chance(0.5)
        if flattened:
            x = self.add("Flatten", x)
        else:
            x = self.add(self.random.choice(["GlobalAvgPool#", "GlobalMaxPool#"]), x)
        if self.chance(0.6):
            x = self.add("Dense", x, units=self.channels(least=3))
            # Pooled noise barely differs between samples, so batch norm would magnify rounding.
            x = self.activation(self.batch_norm(x) if flattened and not self.plan.sequential else x)
            x = self.dropout(x) if self.chance(0.3) else x
        return self.add("Dense", x, units=self.random.randint(2, 19), use_bias=self.chance(0.9))

    def finish(self, x, kinds):
        kind, arguments = self.random.choice(kinds), {}
        if kind == "CrossEntropy" or (kind == "MSE" and self.chance(0.3)):
            x = self.add("Softmax", x)
        elif kind == "SoftmaxCrossEntropy" and self.chance(0.3):
            arguments["label_smoothing"] = 0.1
        self.plan.outputs.append(x)
        self.plan.losses.append((kind, arguments))
        self.plan.loss_weights.append(1.0 if self.plan.sequential else self.random.uniform(0.3, 2))


class _Branches(_Chains):
    def residual(self, x):
        y = self.add("ReLU", self.batch_norm(self.same_conv(x, self.channels(), kernel=3)))
        y = self.batch_norm(self.same_conv(y, self.shapes[x][-1]))
        return self.add("ReLU", self.add("Add", x, y))

    def concatenation(self, x):
        branches = [self.activation(self.same_conv(x, self.random.randint(1, 12))) for _ in "ab"]
        if self.shapes[x][-1] <= 16:
            branches.insert(self.random.randint(0, 2), x)
        return self.add("Concat", *branches)

    def shared(self, x):
        conv = self.spec("Conv#", filters=self.shapes[x][-1], kernel_size=3, padding="same")
        many = self.plan.batch_size * math.prod(self.shapes[x][:-1]) >= 8
        norm = self.spec("BatchNorm" if many else "ChannelScale")
        for _ in range(2):
            x = self.activation(self.use(norm, self.use(conv, x)))
        return x

    def squeeze_and_excite(self, x):
        gate = self.add("Dense", self.add("GlobalAvgPool#", x), units=self.shapes[x][-1])
        return self.add("Multiply", x, self.add("Sigmoid", gate))

    def pool_and_unpool(self, x):
        x = self.same_conv(x, self.channels())
        pooled = self.halve(x)
        unpool = self.spec("MaxUnpool#", pool=self.plan.uses[-1][0].name)
        y = self.same_conv(pooled, self.shapes[x][-1])
        return self.add("Add", x, self.use(unpool, y, shape=self.shapes[x]))

    def transposed(self, x):
        if self.rank != 2:
            return self.conv_block(x)
        x = self.halve(x) if max(self.shapes[x][:-1]) > 8 else x
        stride = self.per_axis(lambda: self.random.randint(1, 2))
        kernel = self.per_axis(lambda: self.random.randint(2, 4))
        arguments = {
            "padding": tuple(self.random.randint(0, (size - 1) // 2) for size in kernel),
            "output_padding": tuple(self.random.randrange(step) for step in stride),
            "filters": self.random.randint(1, 20),
            "use_bias": self.chance(0.7),
        }
        x = self.add("ConvTranspose2D", x, kernel_size=kernel, stride=stride, **arguments)
        return self.activation(x)

    def rearrange(self, x):
        *sides, channels = self.shapes[x]
        axes = self.random.sample(range(1, self.rank + 1), self.rank)
        choices = [
            ("Permute", {"axes": (*axes, self.rank + 1)}),
            ("Reshape", {"shape": (*sides[::-1], channels)}),
            ("Slice", {"start": channels // 3, "stop": channels}),
            ("Slice", {"start": 0, "stop": max(sides[0] - 1, 1), "axis": 1}),
            ("ChannelScale", {}),
            ("LocalResponseNorm", {"size": self.random.randint(1, 5), "alpha": 0.5}),
        ]
        if self.rank == 2:
            choices += [
                ("ZeroPad2D", {"padding": ((1, 0), (0, 2))}),
                ("Upsample2D", {"size": (2, 1)}),
            ]
        kind, arguments = self.random.choice(choices)
        return self.add(kind, x, **arguments)


def random_sequential(seed):
    """A 2-D classifier of the basic layers."""
    grow = _Chains(seed, sequential=True)
    x = grow.rescale(0) if grow.chance(0.3) else 0
    blocks = [*[grow.usual_block] * 5, *[grow.conv_block] * 4, grow.pool, grow.pool, grow.dropout]
    for block in grow.random.choices(blocks, k=grow.random.randint(2, 4)):
        x = block(x)
    grow.finish(grow.classifier(x), ["SoftmaxCrossEntropy", "SoftmaxCrossEntropy", "MSE"])
    return grow.plan


def random_graph(seed):
    """A graph in 1, 2 or 3 dimensions, with one or two inputs and up to three outputs."""
    grow = _Branches(seed, sequential=False)
    grow.plan.data_format = grow.random.choice(["channels_last"] * 2 + ["channels_first"])
    x = 0
    if grow.plan.input_count == 2:
        filters, merge = (
            grow.random.randint(1, 20),
            grow.random.choice(["Add", "Multiply", "Concat"]),
        )
        x = grow.add(merge, grow.same_conv(0, filters), grow.same_conv(1, filters))
    blocks = [
        *[grow.usual_block, grow.conv_block] * 3,
        *(grow.residual, grow.concatenation, grow.shared, grow.squeeze_and_excite, grow.pool),
        *(grow.transposed, grow.rearrange, grow.rearrange, grow.dropout),
    ]
    if grow.chance(0.15):
        x = grow.pool_and_unpool(x)  # Only here: later values can tie, and unpooling shows who won.
    trunk = []
    for block in grow.random.choices(blocks, k=grow.random.randint(2, 4)):
        x = block(x)
        trunk.append(x)
    losses = ["SoftmaxCrossEntropy"] * 2 + ["CrossEntropy", "SigmoidCrossEntropy", "MSE", "MAE"]
    for x in [trunk[-1], *grow.random.choices(trunk, k=grow.random.choice([0, 0, 1, 2]))]:
        per_pixel = grow.chance(0.35)
        head = grow.same_conv(x, grow.random.randint(2, 9)) if per_pixel else grow.classifier(x)
        grow.finish(head, losses)
    for spec in grow.plan.specs[-2:]:
        spec.frozen = False  # So that there is something to train.
    return grow.plan
