"""The kernel IR: typed expression trees inside structured statements. It knows nothing of graphs or schedules.

A variable is an object, and two pieces of code share one only if it is passed between them. `names` chooses what it is
called, `verifier` checks scopes and types, and only `printer` makes C++ text.
"""
