"""Trace each kind of module once, and copy its nodes for the others of its kind.

The first call of a kind is traced as ever, and becomes a *template*. A later call gets a copy, a
*stamp*, if its arguments are alike and all that the template read of its module is equal in this
one. While Dynamo traces, a stamp is one node. The backend receives the flat graph.
"""
