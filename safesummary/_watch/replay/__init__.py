"""Runs a bad step again, one op at a time, to find where its NaN or Inf was born.

origins, plan, recording    while the step is built or run: what a replay will need
graph, tape                 the replay of a traced step, and that of an eager one
dataflow, resources         a graph's order of ops, and stand-ins for its variables
lineage                     follows the bad values from op to op
diagnose                    turns all that into a `Diagnosis`, which is plain data
"""
