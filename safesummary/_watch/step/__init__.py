"""What runs in a training step.

A *step* is the stretch of the program in which an update is made, and there are three kinds:

    traced     a function or a loop's body, such as Keras' `train_step`, from its start to its end
    session    one `Session.run`
    eager      one `strategy.run`, or else from a tape to the optimizer: a loop has no end to see

All three judge an `Update` with `check`, and hand the record to their `Watcher`. They differ in
where the check's state is stored, in how they set evidence aside, and in how they find and undo
what the step wrote. Each has a folder, and the files here are what they share. `inference` is for
Keras' steps with no update.
"""
