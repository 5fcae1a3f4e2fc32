"""Pipeline stages: chosen on the surveyed graph, and cut out of the rewritten one."""
