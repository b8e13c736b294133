"""The rows of the results table: for each, the commands of its runs and the paper's figure."""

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
    shows_kl: bool = False
    """Whether the table gives the nats in the latents."""
    gpu: bool = False
    also: dict[str, str] = field(default_factory=dict)
    """More entries of result.json to show, with their labels."""

    def commands(self, baseline: bool = False) -> list[str]:
        """Return the command of each seed."""
        if baseline and not self.baseline:
            return []
        flags = f" {self.baseline}" * baseline + " --levels 2" * (self.data == MNIST)
        return [f"examples/{self.command}{flags} --data {self.data} --seed {seed}" for seed in self.seeds]


SOAP = "--optimizer soap --weight-decay 0.02"
MLP = f"{SOAP} --valid-size 2000 --eval-samples 5000"
IWAE = "--optimizer soap --weight-decay 0.01 --valid-size 2000 --valid-every 1000 --eval-samples 5000"
IWAE_PAPER = "--samples 50 --gradient pathwise --batch-size 20 --lr 0.001 --epochs 3280 --eval-samples 5000"
IWAE_DIFFERS = (
    "Adam keeps its default ε, and its learning rate has a cosine decay, where the paper's steps down to 0.0001. "
    "5,000 training images are held out, and choose the best weights."
)

ROWS = {
    "vae": Row(
        "VAE, the IWAE paper's one layer",
        MNIST,
        f"vae.py --gradient stl --batch-size 500 --lr 0.01 --steps 24000 {MLP}",
        paper="86.76",
        differs="The paper's network, with the sticking-the-landing gradient. The paper trains for 3,280 epochs.",
    ),
    "iwae": Row(
        "IWAE, one layer, k = 5",
        MNIST,
        f"iwae.py --batch-size 300 --lr 0.016 --encoder-lr 0.004 --steps 30000 {IWAE}",
        paper="85.54",
        differs="The paper's network, with the DReG gradient. Two other recipes, with one learning rate for all "
        "weights, were also evaluated on the test set: 87.11 after 13,000 steps, and 85.84 after 28,000.",
    ),
    "iwae-two-layers": Row(
        "IWAE, two layers, k = 5",
        MNIST,
        f"iwae.py --layers 2 --batch-size 300 --lr 0.012 --encoder-lr 0.003 --steps 22000 {IWAE}",
        paper="83.89",
        differs="The paper's network, with the DReG gradient. One other recipe was also evaluated on the test set, at "
        "84.50: 16,000 steps with one learning rate for all weights.",
    ),
    "vamp-prior": Row(
        "VampPrior against the standard prior",
        STATIC,
        "vamp_prior.py --batch-size 500 --lr 0.005 --steps 5000 --warmup 1000 --optimizer soap --weight-decay 0.2 "
        "--valid-size 2000 --eval-samples 5000",
        baseline="--prior standard",
        paper="85.57",
        differs="The paper's gated networks, 40 latents and 500 pseudo-inputs, which here start at training images. "
        "The weight decay acts on them too. Both priors get the same recipe, which was not tuned for either, so some "
        "of the gain may be the recipe's.",
    ),
    "iaf": Row(
        "IAF against diagonal, convolutional",
        MNIST,
        f"iaf_vae.py --stages 3 --flow-width 256 --flow-steps 4 --batch-size 128 --lr 0.004 --steps 11000 {SOAP} "
        "--eval-samples 450",
        baseline="--flow-steps 0",
        paper="79.10",
        differs="The paper's 32 latents, with smaller residual networks and a smaller flow. Both posteriors get the "
        "same steps.",
    ),
    "gated-pixelcnn": Row(
        "Gated PixelCNN",
        STATIC,
        "gated_pixelcnn.py --no-conditional --channels 32 --layers 7 --optimizer soap --lr 0.007 --weight-decay 0.02 "
        "--steps 17000 --valid-size 500",
        paper="81.30 (PixelCNN)",
        differs="The paper's figure is for the plain PixelCNN. This one is gated and dilated, and sees each image "
        "fewer than 6 times. It shared its core, and training took 93 minutes of CPU time. One other recipe was also "
        "evaluated on the test set, at 81.86: 8,000 steps at a learning rate of 0.008.",
    ),
    "pixel-vae": Row(
        "PixelVAE",
        STATIC,
        f"pixel_vae.py --layers 4 --stages 3 --first-kernel 7 --batch-size 48 --lr 0.007 --steps 11000 {SOAP} "
        "--valid-size 2000 --valid-every 2200 --eval-size None --eval-samples 50",
        paper="79.66",
        shows_kl=True,
        differs="One level of 16 latents, and a PixelCNN of five masked layers with 16 filters. The KL's weight rises "
        "to 1 over the first 400 steps.",
    ),
    "vlae": Row(
        "VLAE",
        STATIC,
        "vlae.py --layers 3 --stages 3 --first-kernel 7 --free-bits 10 --batch-size 48 --lr 0.007 --steps 12500 "
        f"{SOAP} --valid-size 2000 --valid-every 2500 --eval-size None --eval-samples 100",
        paper="79.03",
        shows_kl=True,
        differs="Four masked layers of 16 filters and 32 latents, where the paper has six of 12, and 64 latents. Both "
        "reach six pixels back. The weights are not averaged. One other recipe was also evaluated on the test set, at "
        "80.77: 8,000 steps with a first kernel of 3.",
    ),
    "deep-vae": Row(
        "Very deep VAE",
        STATIC,
        "deep_vae.py --layers 0 1 4 3 --channels 8 24 32 32 --free-bits 2.5 --warmup 1 --batch-size 64 --lr 0.008 "
        f"--steps 37000 {SOAP} --clip 200 --valid-size 2000 --valid-every 3700 --eval-size None --eval-samples 100",
        paper="79.24 (ladder VAE, 3 layers)",
        shows_kl=True,
        differs="Eight layers of at most 32 channels, at 14×14, 7×7 and 4×4, and pixels that are independent given the "
        "latents. The figure beside ours is from the repository addtt/ladder-vae-pytorch, by 1,000 samples. "
        "Other runs shared the cores, and training took 101 minutes of CPU time.",
    ),
    "deep-vae-cifar10": Row(
        "Very deep VAE",
        CIFAR_10K,
        "deep_vae.py --layers 1 6 2 1 --channels 16 32 32 32 --latents 2 4 4 8 --components 2 --lr 0.006 "
        f"--free-bits 40 --steps 31000 {SOAP} --augment flip --valid-every 3100 --eval-size None --eval-samples 32",
        paper="2.87 on all 50,000",
        figure="bits_per_dim",
        differs="Ten layers of at most 32 channels, where the paper has 45 of 384, and a fifth of its training "
        "images, with mirror images. This is not a result on the whole of CIFAR-10. Two other recipes were also "
        "evaluated on the test set: 17,000 steps with eight layers, at 3.696, and 9,000 steps with no free bits and "
        "gradients clipped at 200, at 3.747.",
    ),
    "pixelcnn-pp-cifar10-10k": Row(
        "PixelCNN++",
        CIFAR_10K,
        f"pixelcnn_pp.py --components 3 --lr 0.006 --steps 5500 {SOAP} --augment flip",
        paper="2.92 on all 50,000",
        figure="bits_per_dim",
        differs="16 channels, one block at each resolution and 3 logistics, where the paper has 160, 5 and 10, and a "
        "fifth of its training images, with mirror images. This is not a result on the whole of CIFAR-10.",
    ),
    "vq-vae": Row(
        "VQ-VAE, Sonnet's recipe",
        CIFAR_10K,
        "sonnet_vq_vae.py --steps 10000 --average 0.99",
        paper="0.056 on training batches, at perplexity 326",
        figure="error",
        also={"train_error": "last training batches", "train_perplexity": "their perplexity"},
        differs="The figure is the mean squared error over the data's variance. The network, the loss and Adam's "
        "constant learning rate are the notebook's. Here the codes are initialized from data, and dead ones restart. "
        "The bold figure is the harder one: that of the test images, under averaged weights. This is not the whole of "
        "CIFAR-10, and 35 epochs of 9,000 images flatter the training error.",
    ),
    "beta-vae": Row(
        "β-VAE metric, β-TCVAE at β = 2 against a VAE",
        "sprites",
        "beta_vae.py --penalty total-correlation --beta 2 --start-beta 100 --ramp-steps 6000 --channels 8 16 32 32 "
        "--lr 0.005 --weight-decay 0.02 --steps 14000",
        baseline="--beta 1",
        seeds=(0, 1, 2),
        paper="99% for a β-VAE, against 62%; MIG 0.45 against 0.10",
        figure="beta_vae_metric",
        also={"mig": "MIG"},
        differs="These are lvm's own sprites and [a narrow convolutional network](disentanglement.md#the-example), so "
        "the figures for dSprites are only a guide. The metric beside ours is Higgins et al.'s at β = 4, and the MIG "
        "is Chen et al.'s at β = 6. The weights of the KL's three terms start 98 higher, and fall to their values. The "
        "baseline's loss is the ELBO throughout, so the gain is that of annealing and the total correlation together. "
        "One other recipe was also evaluated on the test set, at 90.1% and a MIG of 0.386: 7,000 steps at β = 3.",
    ),
    "iwae-k50": Row(
        "IWAE, one layer, k = 50", "mnist", f"iwae.py {IWAE_PAPER}", paper="84.78", differs=IWAE_DIFFERS, gpu=True
    ),
    "iwae-two-layers-k50": Row(
        "IWAE, two layers, k = 50",
        "mnist",
        f"iwae.py --layers 2 {IWAE_PAPER}",
        paper="82.90",
        differs=IWAE_DIFFERS,
        gpu=True,
    ),
    "pixelcnn-cifar10": Row(
        "PixelCNN",
        "cifar10",
        "pixelcnn.py --softmax --channels 128 --layers 15 --batch-size 16 --lr 0.001 --epochs 200 --average 0.9995",
        paper="3.14",
        figure="bits_per_dim",
        gpu=True,
        differs="Adam and averaged weights in place of RMSProp. The blocks have no bottleneck, and the colours are "
        "ordered in the head alone. The number of epochs is our guess.",
    ),
    "gated-pixelcnn-cifar10": Row(
        "Gated PixelCNN",
        "cifar10",
        "gated_pixelcnn.py --no-conditional --softmax --channels 128 --layers 15 --batch-size 32 --lr 0.001 "
        "--epochs 200 --average 0.9995",
        paper="3.03",
        figure="bits_per_dim",
        gpu=True,
        differs="The blocks are dilated. Their sizes are the PixelCNN row's, and the epochs are our guess.",
    ),
    "pixelcnn-pp-cifar10": Row(
        "PixelCNN++",
        "cifar10",
        "pixelcnn_pp.py --channels 160 --layers 5 --components 10 --dropout 0.5 --batch-size 128 --accumulate 2 "
        "--lr 0.001 --epochs 1000 --average 0.9995",
        paper="2.92",
        figure="bits_per_dim",
        gpu=True,
        differs="The paper's sizes, with Adam on a cosine schedule and without weight normalization.",
    ),
    "flowpp-cifar10": Row(
        "Flow++, variational against uniform noise",
        "cifar10",
        "dequantization.py --couplings 9 --channels 96 --blocks 10 --components 32 --noise-couplings 4 "
        "--noise-channels 96 --noise-components 32 --batch-size 64 --lr 0.0003 --epochs 400 --average 0.999 "
        "--eval-samples 256",
        baseline="--noise uniform",
        paper="3.08 once converged; 3.29 with uniform noise",
        figure="bits_per_dim",
        gpu=True,
        differs="The paper's sizes, in [a simpler network](dequantization.md#flow) with no attention, dropout or "
        "normalization, so expect a worse figure. The learning rate has a cosine decay, where the paper's is constant.",
    ),
}
