"""What a reading means, and the words for it. All here takes plain data, and no TensorFlow.

monitor, history      a `Reading` becomes a `Decision`
findings              a `Case` and a `Diagnosis` become a `Finding`
wording, phrases      the sentences of a finding
reasons               why a given op gives NaN or Inf
"""
