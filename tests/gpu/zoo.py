"""A small objective for each kind of model, built by the examples' own functions."""

import importlib

import torch

import lvm

SHAPE = (1, 8, 8)
ZOO = {  # the example, the levels, its model's arguments, and the objective
    "vae": ("vae", 2, {"latents": 4}, lvm.ELBO),
    "conditional conv vae": ("vae", 16, {"latents": 4, "network": "conv", "components": 3, "classes": 3}, lvm.ELBO),
    "two-layer iwae": ("iwae", 2, {"layers": 2}, lambda model: lvm.IWAE(model, 3)),
    "iaf": ("iaf_vae", 2, {"latents": 4, "channels": 4}, lvm.ELBO),
    "hierarchy": ("hierarchical_vae", 2, {"layers": (1, 1), "channels": 8}, lvm.ELBO),
    "belief net": ("discrete_vae", 2, {"layers": (6,)}, lambda model: lvm.VIMCO(model, 3)),
    "made": ("pixelcnn", 2, {"model": "made", "channels": 4, "layers": 1}, lvm.MaximumLikelihood),
    "pixelcnn": ("pixelcnn", 4, {"channels": 8, "layers": 1}, lvm.MaximumLikelihood),
    "pixelrnn": ("pixelcnn", 2, {"model": "pixelrnn", "channels": 4, "layers": 1}, lvm.MaximumLikelihood),
    "gated pixelcnn": ("gated_pixelcnn", 2, {"channels": 8, "layers": 1, "classes": 3}, lvm.MaximumLikelihood),
    "pixelcnn++": ("pixelcnn_pp", 256, {"channels": 8}, lvm.MaximumLikelihood),
    "pixelsnail": ("pixelsnail", 2, {"channels": 8, "convolutions": 1}, lvm.MaximumLikelihood),
    "pixel vae": ("pixel_vae", 2, {"channels": 8, "layers": 1}, lvm.ELBO),
    "vq-vae": ("vq_vae", 256, {"codes": 4, "channels": 8, "layers": 1}, lvm.VQLoss),
    "vq-vae-2": ("vq_vae2", 256, {"codes": 4, "channels": 8, "layers": 1}, lvm.VQLoss),
    "flow++": ("dequantization", 256, {"couplings": 2, "channels": 8}, lvm.ELBO),
}


def build(name):
    """Return an objective, and 20 examples with their contexts or None. They are the same on each call."""
    example, levels, arguments, objective = ZOO[name]
    torch.manual_seed(0)
    model = importlib.import_module(example).make_model(shape=SHAPE, levels=levels, **arguments)
    x = torch.randint(levels, (20, *SHAPE), dtype=torch.uint8)
    return objective(model), x, torch.arange(20) % 3 if "classes" in arguments else None
