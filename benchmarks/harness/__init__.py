"""What the benchmarks share.

learner      one training loop for every contender
ours, peer   the contenders: lorapass, and PEFT with bitsandbytes
measurement  runs a contender in a process of its own, and measures time and memory
memory       counts it, for a process and for tensors
texts        real text
workloads    batches of it, with an adapter to start from
report       tables
"""
