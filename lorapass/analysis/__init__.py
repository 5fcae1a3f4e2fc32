"""Compile without weights, to report on a plan or to choose one."""
