"""Around train.py: its flags, the learner, and a run with its logs and checkpoints."""
