"""From a measurement to the disk, where Python is at hand: eagerly and in `tf.function`.

the program's thread    Pending -> eager | traced -> writer_thread.hand_over, or a ring
the writer thread       Layout -> Template -> Record -> deliver -> Sink.put
each sink's thread      EventFile
"""
