"""The option `watch`: check each update, and name the op where NaN or Inf is born.

    optimizers -> functions | sessions -> check    in the step: one sum of squares a gradient
    monitor -> replay -> diagnosis -> wording      in Python: the log, and at the alarm the culprit

A healthy step does nothing more. A bad one sets its sources aside (`evidence`), and its ops are
then run again, one at a time. `notes` and `fit` remember what the graph alone does not tell.
"""
