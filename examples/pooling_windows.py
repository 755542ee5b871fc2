"""Draw the windows of each kind of pooling, from the layers' own connection tables.

Each small grid is the input, with the cells that one output reads marked. The grids are laid out
like the outputs. Last comes a receptive field: the same question, through several layers.
"""

import minidnn as nn

HEIGHT, WIDTH = 5, 7
INPUT = (HEIGHT, WIDTH, 1)


def grid(cells: list[tuple[int, ...]], height: int = HEIGHT, width: int = WIDTH) -> list[str]:
    return [
        " ".join("#" if (row, column) in cells else "." for column in range(width))
        for row in range(height)
    ]


def show(grids: list[list[str]]) -> None:
    for lines in zip(*grids, strict=True):
        print("    " + "    ".join(lines))
    print()


def draw_pool(title: str, pool: nn.Layer) -> None:
    net = nn.Sequential([pool], INPUT)
    rows, columns = net.output_shape[:-1] or (1, 1)  # A global pool has one window.
    print(f"{title}\n{pool!r}\n")
    for row in range(rows):
        show([grid(pool.out2in((row, column))) for column in range(columns)])


def draw_unpool(title: str, layers: list[nn.Layer], input_shape: tuple[int, ...]) -> None:
    """Here a grid is the output, with the cells that one value can go to."""
    height, width, _ = nn.Sequential(layers, input_shape).output_shape
    unpool = layers[-1]
    rows, columns, _ = unpool.input.shape
    print(f"{title}\n{unpool!r}\n")
    for row in range(rows):
        show([grid(unpool.in2out((row, column)), height, width) for column in range(columns)])


def main() -> None:
    draw_pool("Max: the odd row and column are left out", nn.MaxPool2D(2))
    draw_pool("Max, ceil mode: clipped windows cover them", nn.MaxPool2D(2, ceil_mode=True))
    draw_pool("Max, dilated", nn.MaxPool2D(2, dilation=2))
    draw_pool("Average, padded: it divides by the marked cells", nn.AvgPool2D(3, 3, padding=1))
    draw_pool("LP, overlapping", nn.LPPool2D(2, 3, stride=2))
    draw_pool(
        "Adaptive: neighbours share a cell where sizes do not divide", nn.AdaptiveAvgPool2D(2)
    )
    draw_pool("Fractional: random_u moves the cuts", nn.FractionalMaxPool2D((2, 4), random_u=0.3))
    draw_pool("Global", nn.GlobalMaxPool2D())

    pool = nn.MaxPool2D(2)
    draw_unpool("Max unpooling: to the cell that won", [pool, nn.MaxUnpool2D(pool)], INPUT)
    draw_unpool("Average unpooling: to every cell", [nn.AvgUnpool2D(3, stride=2)], (2, 3, 1))

    layers = [nn.Conv2D(4, 3, padding="same"), nn.ReLU(), nn.MaxPool2D(2, name="pool")]
    net = nn.Sequential(layers, INPUT)
    print("Receptive fields of the first row, after a 3x3 convolution and a 2x2 pool\n")
    show([grid(net.receptive_field("pool", (0, column))) for column in range(3)])


if __name__ == "__main__":
    main()
