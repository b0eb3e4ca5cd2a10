"""Trains the frozen layers for --frozen=pretrained on public images, and prints where they are.

It uses CIFAR-100 if TFDS has it on this machine, and else classes 2 to 9 of CIFAR-10.
"""

import tfaudit
from tfaudit import cli

FLAGS = cli.Flags()
FLAGS.add("data_dir", str, None, "Where TFDS keeps its data.")


def pretrain(command: str) -> object:
    cli.import_tensorflow_quietly()
    return tfaudit.pretrained_layers(FLAGS.data_dir, verbose=True)


if __name__ == "__main__":
    cli.run("tfaudit.pretrain", __doc__, FLAGS, pretrain)
