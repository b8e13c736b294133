"""What the example scripts share: their flags, their run folder and their final report."""

from lvm.experiment.images import Experiment, restore
from lvm.experiment.settings import Settings, launch

__all__ = ["Experiment", "Settings", "launch", "restore"]
