"""The installed command: selective-mixup train|analysis|predict ..."""

import importlib
import sys
from pathlib import Path

COMMANDS = ("train", "analysis", "predict")


def main() -> None:
    usage = f"usage: selective-mixup {'|'.join(COMMANDS)} [--help] ..."
    command = sys.argv[1] if len(sys.argv) > 1 else ""
    if command in ("-h", "--help"):
        print(usage)
        return
    if command not in COMMANDS:
        sys.exit(usage)
    sys.path.insert(
        0, str(Path(__file__).parent)
    )  # the scripts import each other by their plain names
    arguments = sys.argv[2:]
    importlib.import_module("common.cli").run(
        lambda: importlib.import_module(command).main(arguments)
    )


if __name__ == "__main__":
    main()
