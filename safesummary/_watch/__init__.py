"""The option `watch`: check each update, and name the op where NaN or Inf is born.

Each part imports only from those below it. `docs/internals.md` follows a bad batch through them.

    hooks/       wraps TensorFlow and Keras, and tells the rest what the program is doing
    step/        what runs in a training step: the check, the evidence and the undoing
    watcher      owns an optimizer's state, and is the one way by which a reading arrives
    stores       where a check keeps its state and its evidence between two updates
    output/      the log, the terminal and the saved findings
    replay/      runs a bad step again, op by op, and gives a `Diagnosis`
    guarding     keeps our errors and our ops from touching the program
    decide/      what a reading means, and the words for it; it needs no TensorFlow
    types        the plain data that passes between all these
"""
