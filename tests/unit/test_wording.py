"""From a diagnosis, written out as plain data, to the words of a finding."""

import dataclasses
import inspect

import numpy as np
from readings import INF, NAN, description, facts, reading

from safesummary._watch.decide import findings
from safesummary._watch.decide.history import History
from safesummary._watch.types import Cause, Diagnosis, Layer, Place, Position, SourceLine, Sources

LINE = SourceLine("/project/model.py", 41, "return tf.sqrt(x)")


def finding_for(diagnosis, loss=0.5, **more):
    bad = reading(3, NAN, NAN, alarm=True, loss=loss)
    return findings.of_step(findings.Case(description(), bad, History(), **more), diagnosis)


def test_an_op_of_the_backward_pass_is_named_by_its_forward_op():
    place = Place(
        "Sqrt", LINE, Layer("distance", "Distance"), is_backward=True, is_gradient_of=True
    )
    cause = Cause(
        "op",
        facts(INF),
        place,
        inputs=[facts(0, 32.6)],
        reason="the gradient of sqrt at 0 is infinite",
        bad_rows=np.array([False, True]),
    )
    batch = np.ones([2, 3])
    found = finding_for(Diagnosis(cause, Sources((batch,), {"x": batch})), position=Position(1, 3))
    assert found.text == inspect.cleandoc("""
        update 3 (epoch 1, batch 3) is the first that is not finite.
          Born in the backward pass of Sqrt, in layer 'distance':
            model.py:41  return tf.sqrt(x)
          Its input was from 0 to 32.6, and the gradient of sqrt at 0 is infinite.
          The result is bad only in row 1 of 2.
          The batch and the loss were finite.
    """)
    assert dataclasses.astuple(found)[:8] == (
        3,
        1,
        3,
        "backward",
        "Sqrt",
        "distance",
        "/project/model.py",
        41,
    )
    assert found.inputs[0] is batch


def test_a_bad_batch_is_named_with_its_rows_and_columns():
    value = np.float32([[1, 1], [1, NAN], [INF, 1]])
    cause = Cause("batch", facts(NAN, INF), name="x['age']", value=value)
    found = finding_for(Diagnosis(cause), loss=NAN)
    assert (found.origin, found.culprit) == ("batch", "x['age']")
    assert "x['age'] has NaN and +Inf in rows 1 and 2, in all 2 columns." in found.text


def test_an_op_of_keras_own_is_laid_to_the_layer():
    layer = Layer("norm", "BatchNormalization")
    cause = Cause("op", facts(NAN), Place("Mean", LINE, layer, stock_layer=layer))
    text = finding_for(Diagnosis(cause), loss=NAN).text
    assert "Born in layer 'norm' (BatchNormalization), in its op Mean, reached from:" in text


def test_a_variable_that_another_optimizer_has_spoiled_points_to_that_one():
    value = np.float32([NAN, 1])
    cause = Cause("variable", facts(NAN), name="critic", value=value)
    diagnosis = Diagnosis(cause, Sources(variables={9: ("critic", value)}))
    text = finding_for(diagnosis, loss=NAN, spoiled_by_others={9: 2}, is_one_of_several=True).text
    assert text == inspect.cleandoc("""
        update 3 (of the SGD that trains 'w') is the first that is not finite.
          The variable 'critic' already held NaN at [0] when the step began.
          It was spoiled by update 2 of another optimizer, which has a finding of its own.
    """)


def test_with_no_cause_it_gives_the_symptoms_and_the_obstacle():
    found = finding_for(Diagnosis(obstacle="The step could not be run again."), loss=INF)
    assert (found.origin, found.culprit) == ("unknown", None)
    assert found.text.split("\n  ")[1:] == [
        "The loss is inf. 1 of 1 gradients are not finite; the last is that of 'w'.",
        "The step could not be run again.",
    ]
