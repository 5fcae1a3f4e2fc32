"""What the benchmarks share.

learner      one training loop for every contender
ours, peer   the contenders: lorapass, and PEFT with bitsandbytes
measurement  runs a contender in a process of its own, and measures time and memory
texts        batches of real text
report       tables
"""
