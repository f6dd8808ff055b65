"""The plain policy's log-probs, sooner: a group's prompt runs once, and its completions share its keys and values.

choice.py gives a command this policy where it applies, and where check.py finds that it agrees with the plain one.
"""
