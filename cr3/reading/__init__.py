"""What a reply says. No torch.

text.py       a reply without its thinking, LaTeX and Markdown
cues.py       the words, English and Chinese, with which a reply declares, denies, doubts or concludes
mentions.py   a place where a reply names an answer, and what the words round it make of it
naming.py     where a reply names an option: by its letter, its text or its value
options.py    the rules that read a choice among options
numerals.py   numbers, however they are written
free_form.py  the rules that read an open answer
values.py     whether two answers have one value: the rule for a user's own questions
"""
