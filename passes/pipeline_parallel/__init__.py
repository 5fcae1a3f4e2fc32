"""Pipeline stages: chosen on the graph of a dry run, and cut out of the rewritten one."""
