"""The rules that read a choice among options.

A rule is given the places where the reply names an option, less those that it denies or doubts, and returns the
ones that are its choice. The first rule that returns any decides. If they name two options, the reply is unread.
"""

import re
from collections.abc import Sequence

from cr3.reading import cues
from cr3.reading.free_form import read_result
from cr3.reading.mentions import (
    Mention,
    answers_of,
    asserted,
    find_mentions,
    is_alone_on_its_line,
    is_called_right,
    is_concluded,
    is_declared,
    is_in_first_sentence,
    is_in_main_clause,
    is_stated,
    is_tentative,
    narrowed,
    standing,
    with_second_thoughts,
)
from cr3.reading.naming import NOT_ON_OFFER, Options, option_spans, quantities
from cr3.reading.text import final_text, only, without_markup

AFTER_A_LABEL = cues.cue(r" ?(?:[^\w ]|$|because|since|as\b|the\b)")
AFTER_A_TEXT = cues.cue(r"[.!\n]|,? (?:because|since)")
PETS = {"A": "cat", "B": "dog", "C": "hot dog"}  # for the examples


def read_option(reply: str, options: Options) -> str | None:
    """The label that a reply chooses, or None if it chooses none or several.

    >>> [read_option(reply, PETS) for reply in ("A.", "(b)", "It is a dog", "A or B", "The answer is not B")]
    ['A', 'B', 'B', None, None]
    >>> read_option("The second image.", {"First": "", "Second": ""})
    'Second'
    """
    text = without_markup(final_text(reply))
    if text.removesuffix(".") in options:  # most replies, and much quicker
        return text.removesuffix(".")
    mentions = standing(find_mentions(text, option_spans(text, options)))
    mentions = [mention for mention in mentions if not repeats_the_options(mention, options)]
    for rule in RULES:
        chosen = rule(mentions)
        if chosen and rule is text_in_a_sentence and set(quantities(options)) >= answers_of(chosen) - {NOT_ON_OFFER}:
            return worked_out(text, options)
        if chosen:
            label = only(with_second_thoughts(chosen, mentions))
            return label if label in options else None
    return None


def repeats_the_options(mention: Mention, options: Options) -> bool:
    return mention.answers == set(options) and (mention.is_list or len(options) > 2)


def last_line(mentions: Sequence[Mention]) -> list[Mention]:
    r"""The last line is one option and nothing else.

    >>> read_option("I see no cat at node A.\n\n**B**", PETS)
    'B'
    """
    if not mentions:
        return []
    last = mentions[-1]
    ends_the_reply = not re.search(r"[\w§]", last.after)
    return [last] if ends_the_reply and is_alone_on_its_line(last) and len(last.answers) == 1 else []


def declared(mentions: Sequence[Mention]) -> list[Mention]:
    r"""The reply says what the answer is, or boxes it. If it does so twice, the last time counts.

    >>> [read_option(reply, PETS) for reply in (r"The answer is A. No: $\boxed{\text{B}}$", "所以选B。")]
    ['B', 'B']
    >>> read_option("If it purrs, the answer is A. If it barks, the answer is B.", PETS)
    """
    found = [mention for mention in mentions if is_declared(mention)]
    if found and is_tentative(found[-1]):
        return [mention for mention in found if is_tentative(mention)]
    return narrowed(found, lambda mention: mention.answers != {NOT_ON_OFFER})[-1:]


def called_right(mentions: Sequence[Mention]) -> list[Mention]:
    """The reply says that an option is right.

    >>> [read_option(reply, PETS) for reply in ("A is close, but option B is correct.", "选项B正确")]
    ['B', 'B']
    """
    found = [mention for mention in mentions if is_called_right(mention)]
    return narrowed(found, lambda mention: mention.by_label, is_concluded, is_in_main_clause)


def opening(mentions: Sequence[Mention]) -> list[Mention]:
    r"""The reply opens with a label, its text or both, and does not go on to list others.

    >>> read_option("B dog\nThe cat is behind it.", PETS), read_option("A. cat B. dog", PETS)
    ('B', None)
    """
    if not mentions:
        return []
    first, *others = mentions
    opens = re.fullmatch(cues.BARE, first.before)
    is_set_apart = (AFTER_A_LABEL if first.by_label else AFTER_A_TEXT).match(first.after)
    listed = [other for other in others if other.by_label and heads_an_entry(other)]
    return [first] if opens and is_set_apart and answers_of(listed) <= first.answers else []


def heads_an_entry(mention: Mention) -> bool:
    """It opens a line or a sentence, or is the second label of "§. dog §. cat"."""
    opens = re.search(r"(?:\n|§|[.;] )\W*$", mention.before)
    follows_an_entry = re.fullmatch(r"§[.)] [^.,§]+ §[.)] ", mention.before + "§" + mention.after[:2])
    return bool(opens or follows_an_entry)


def label_in_a_sentence(mentions: Sequence[Mention]) -> list[Mention]:
    """The labels that the reply asserts. Of several, those in its conclusion or its main clause.

    >>> read_option("A is about as small, but it barks, so it must be B.", PETS)
    'B'
    """
    return strongest([mention for mention in asserted(mentions) if mention.by_label])


def text_in_a_sentence(mentions: Sequence[Mention]) -> list[Mention]:
    """The same, for the options' texts.

    >>> [read_option(reply, PETS) for reply in ("It is not a cat but a hot dog.", "I cannot tell if it is a dog.")]
    ['C', None]
    """
    return strongest(asserted(mentions))


def strongest(mentions: Sequence[Mention]) -> list[Mention]:
    kept = narrowed(mentions, is_concluded, is_firm, is_in_main_clause, is_stated)
    return narrowed(kept, lambda mention: is_in_first_sentence(mention) and is_stated(mention) and is_firm(mention))


def is_firm(mention: Mention) -> bool:
    return not is_tentative(mention)


def worked_out(text: str, options: Options) -> str | None:
    """Where the options are numbers, the one that the reply arrives at, and not one in its working.

    >>> read_option("There are 2 on each side, so four in all.", {"A": "2", "B": "4"})
    'B'
    """
    result = read_result(text)
    return only(label for label, number in quantities(options).items() if result and number.value == result.value)


RULES = [last_line, declared, called_right, opening, label_in_a_sentence, text_in_a_sentence]  # the surest first
