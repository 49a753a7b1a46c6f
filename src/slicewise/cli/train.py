"""`slicewise train`."""

from slicewise.cli.shared import Devices, Json, Settings, command, read_config


def train(settings: Settings = None, devices: Devices = None, as_json: Json = False) -> None:
    """Train a model, or resume the run in run.dir.

    With no arguments, trains a small model on Python's own sources in about a minute.

    \b
    Example:
      slicewise train data.train=corpus.jsonl run.dir=runs/first run.steps=2000
    """
    with command(as_json) as output:
        config = read_config(settings)
        from slicewise.training import run

        output.result(run.train(config, devices, output))
