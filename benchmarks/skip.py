"""What `bad_update="skip"` adds to a watched step, in enough rounds to tell 2% from the noise."""

import safesummary

from . import watch

ROUNDS = 501


def measure(logdir, quick, model):
    network, batch = watch.MODELS[model](quick)
    with safesummary.install(watch=True), safesummary.create_file_writer(logdir).as_default():
        for way in watch.WAYS:
            names = ("safesummary", "skip")
            steps = {name: watch.stepper(network, batch, False, watch.WAYS[way]) for name in names}
            for name, step in steps.items():
                watch.seconds(name, step)
            for row in watch.compare(steps, 1 if quick else ROUNDS):
                yield {"case": model + way, **row}
