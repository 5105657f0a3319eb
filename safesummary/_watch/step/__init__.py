"""What runs in a training step.

A *step* is the stretch of the program in which an update is made, and there are three kinds:

    traced     a function or a loop's body, such as Keras' `train_step`, from its start to its end
    session    one `Session.run`
    eager      from the start of a tape to the optimizer, since an eager loop has no end to see

All three judge an `Update` with `check`, and hand the record to their `Watcher`. They differ in
where the check's state is stored, in how they set evidence aside, and in how they undo an update.
"""
