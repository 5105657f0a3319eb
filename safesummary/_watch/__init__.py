"""The option `watch`: check each update, and name the op where NaN or Inf is born.

    optimizers -> functions | eager | sessions      steps in at each update, however it is run
    check, evidence, undo                           in the step: judge it, keep its sources, skip it
    monitor, history                                in Python: the log, the counts and the verdict
    replay, dataflow, lineage -> diagnosis          at the alarm: run its ops again, one at a time
    wording, reasons, saving                        the finding

A healthy step only sums squares. `provenance` and `fit` remember what a graph does not tell.
"""
