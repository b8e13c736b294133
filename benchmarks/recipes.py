"""The rows of the results table: for each, the commands of its runs, the paper's figure and our target."""

from dataclasses import dataclass, field

MNIST, STATIC, CIFAR_10K = "data/mnist.npz", "data/binarized-mnist.npz", "data/cifar10-10k.npz"
DATA_NAMES = {
    MNIST: "dynamic MNIST",
    "mnist": "dynamic MNIST",
    STATIC: "static MNIST",
    CIFAR_10K: "10,000 of CIFAR-10",
    "cifar10": "CIFAR-10",
    "sprites": "sprites",
}


@dataclass(frozen=True)
class Row:
    title: str
    data: str
    command: str
    """An example script with its flags."""
    paper: str
    differs: str
    """How the recipe departs from the paper's."""
    baseline: str = ""
    """Flags that turn the command into the run that it is compared with."""
    seeds: tuple[int, ...] = (0,)
    figure: str = "nll"
    """The entry of result.json that the row reports."""
    target: float | None = None
    """The worst figure that counts as a reproduction."""
    gain: float | None = None
    """By how much the figure must beat the baseline's."""
    least_kl: float | None = None
    """Nats that the latents must carry."""
    gpu: bool = False
    also: dict[str, str] = field(default_factory=dict)
    """More entries of result.json to show, with their labels."""

    def commands(self, baseline: bool = False) -> list[str]:
        """Return the command of each seed."""
        if baseline and not self.baseline:
            return []
        flags = f" {self.baseline}" * baseline
        return [f"examples/{self.command}{flags} --data {self.data} --seed {seed}" for seed in self.seeds]


ROWS = {
    "gated-pixelcnn": Row(
        "Gated PixelCNN",
        STATIC,
        "gated_pixelcnn.py --no-conditional --channels 32 --layers 7 --optimizer soap --lr 0.008 --weight-decay 0.02 "
        "--steps 8000 --valid-size 500",
        paper="81.30 (PixelCNN)",
        target=82.5,
        differs="",
    ),
    "vq-vae": Row(
        "VQ-VAE, Sonnet's recipe",
        CIFAR_10K,
        "sonnet_vq_vae.py --steps 10000 --average 0.99",
        paper="0.056",
        figure="error",
        target=0.056,
        also={"train_error": "last training batches", "train_perplexity": "their perplexity"},
        differs="",
    ),
}
