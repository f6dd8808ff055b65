"""Around evaluate.py: benchmarks, the rules that read a reply, scores, and the folder that they go into."""
