"""Whole test sets as files, beside the models' bounds and other codecs."""

from typing import Any

from studies import Study

Results = list[dict[str, Any]]

STATIC, GREY, CIFAR = "data/binarized-mnist.npz", "data/mnist.npz", "data/cifar10-10k.npz"
BRIEFLY = "--optimizer soap --weight-decay 0.02 --valid-size 500 --eval-size 200"
WHOLE = "The file holds the whole test set with its header, and was read back."


def _ours(results: Results) -> str:
    result = results[-1]
    bits = 8 * result["bytes"]["file"] / result["values"]
    return f"{bits:.4f} bits/dim, {result['excess']:+.2%} from {result['bound']}"


def _details(results: Results) -> str:
    result = results[-1]
    rows = [f"| {name} | {size:,.0f} | {8 * size / result['values']:.4f} |\n" for name, size in result["bytes"].items()]
    doing = {"compress": "Compressing took", "decompress": "decompressing", "sample": "sampling as many images"}
    times = ", ".join(f"{doing[name]} {seconds:.1f} s" for name, seconds in result["seconds"].items())
    header = f"| {result['examples']:,} images | Bytes | Bits/dim |\n|---|---|---|\n"
    return f"{header}{''.join(rows)}\n{times}, on {result['threads']} thread{'s' * (result['threads'] > 1)}."


STUDIES = {
    "compress-vae": Study(
        "A file by a one-layer VAE",
        "Static MNIST",
        (
            f"examples/vae.py --data {STATIC} --batch-size 250 --lr 0.01 --steps 2500 {BRIEFLY} --eval-samples 10",
            f"examples/compress.py runs/compress-vae --data {STATIC}",
        ),
        _ours,
        "0.194 by BB-ANS",
        f"[Bits-back coding](compression.md) under the IWAE paper's network. {WHOLE} Its size includes the seed bits, "
        "and the ELBO is estimated from one draw for each image. `runs/compress-vae` stands for the first command's "
        "folder. PNG and WebP write a file for each image, or one for each sheet of tiled images.",
        _details,
    ),
    "compress-pixelcnn": Study(
        "A file by a gated PixelCNN",
        "Static MNIST",
        (
            f"examples/gated_pixelcnn.py --no-conditional --data {STATIC} --lr 0.008 --steps 3000 {BRIEFLY}",
            f"examples/compress.py runs/compress-pixelcnn --data {STATIC} --time-sampling",
        ),
        _ours,
        "0.194 by BB-ANS",
        "The example's default network, after one epoch. This is the second recipe to see the test set: 1,500 steps "
        f"gave a file of 0.1606 bits/dim. {WHOLE}",
        _details,
    ),
    "compress-grey": Study(
        "A file by a gated PixelCNN, 256 levels",
        "MNIST",
        (
            f"examples/gated_pixelcnn.py --no-conditional --softmax --embed --data {GREY} --lr 0.008 --steps 1400 "
            + BRIEFLY,
            f"examples/compress.py runs/compress-grey --data {GREY}",
        ),
        _ours,
        "1.41 by BB-ANS, which we have not checked in the paper",
        "The example's default network, with a softmax and embedded levels. In short runs on validation images, that "
        f"beat levels that are read as numbers, under a softmax and under a logistic mixture. {WHOLE} Other jobs "
        "shared the core, so the times by the clock are well above the CPU time.",
        _details,
    ),
    "compress-cifar10": Study(
        "A file by a very deep VAE",
        "1,000 test images of CIFAR-10",
        (f"examples/compress.py runs/deep-vae-cifar10 --data {CIFAR}",),
        _ours,
        "WebP, in the row's table",
        f"Bits-back coding, layer by layer, under the model of the row [deep-vae-cifar10](#deep-vae-cifar10). {WHOLE} "
        "Its size includes the seed bits, which only 1,000 images share.",
        _details,
    ),
}
