"""Finding out how a random layer moved each sample, from what it does to a ramp."""

import numpy as np

import minidnn as nn


def drawn_motions(layers, plane, samples, index=0):
    """(samples, 2, 3): the first draws of layers[index], in pixels from the centre.

    Blending a ramp gives the position that was read, wherever no zeros were blended in.
    """
    layers = [type(layer)(**layer.get_config()) for layer in layers]
    offsets = np.indices(plane).transpose(1, 2, 0) - (np.array(plane) - 1) / 2
    ramp = np.concatenate([offsets, np.ones((*plane, 1))], axis=2)
    image = nn.Input(ramp.shape)
    net = nn.Graph(image, [layer(image) for layer in layers], "numpy", dtype="float64")
    outputs = net.forward(np.stack([ramp] * samples), training=True)
    matrices = []
    for moved in outputs[index] if len(layers) > 1 else outputs:
        inside = moved[..., 2] > 1 - 1e-9
        matrices.append(np.linalg.lstsq(ramp[inside], moved[inside][:, :2], rcond=None)[0].T)
    return np.array(matrices)
