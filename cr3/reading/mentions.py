"""A place where a reply names an answer, and what the words round it make of it."""

import itertools
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from cr3.reading import cues

AT_EACH_END = 100  # how many mentions are weighed: a model that loops can write thousands
REACH = 240  # how many characters from an answer a cue may stand


@dataclass(frozen=True)
class Span:
    start: int
    end: int
    answer: str  # an option's label, or a number
    by_label: bool = False  # "B", as against its text


@dataclass(frozen=True)
class Mention:
    """One answer, or several in a row such as "A or B"."""

    answers: frozenset[str]
    by_label: bool
    is_list: bool  # one answer a line
    text: str  # the whole reply, with § for each mention
    at: int  # where this one's § is

    @cached_property
    def before(self) -> str:
        return self.text[max(0, self.at - REACH) : self.at]

    @cached_property
    def after(self) -> str:
        return self.text[self.at + 1 : self.at + REACH]

    @cached_property
    def sentence_before(self) -> str:
        return cues.SENTENCE_END.split(self.before)[-1]

    @cached_property
    def sentence_after(self) -> str:
        return cues.SENTENCE_END.split(self.after)[0]

    @cached_property
    def clause_before(self) -> str:
        return cues.CLAUSE_END.split(self.sentence_before)[-1]

    @cached_property
    def clause_after(self) -> str:
        return cues.CLAUSE_END.split(self.sentence_after)[0]


Test = Callable[[Mention], bool]


def find_mentions(text: str, spans: Iterable[Span], joiner: re.Pattern[str] = cues.AND) -> list[Mention]:
    """The spans in reading order. Those with "or" or the joiner between them are one mention.

    >>> [mention] = find_mentions("It is A or B.", [Span(6, 7, "A"), Span(11, 12, "B")])
    >>> mention.text, sorted(mention.answers)
    ('It is §.', ['A', 'B'])
    """
    text = text.replace("§", " ")
    runs: list[list[Span]] = []
    for span in without_overlaps(spans):
        if runs and (is_joined(text, runs[-1][-1], span, joiner) or is_listed(text, runs[-1], span)):
            runs[-1].append(span)
        else:
            runs.append([span])

    ends = [0, *(run[-1].end for run in runs)]
    starts = [*(run[0].start for run in runs), len(text)]
    between = [text[end:start] for end, start in zip(ends, starts, strict=True)]
    masked = "§".join(between)
    places = [after - 1 for after in itertools.accumulate(len(piece) + 1 for piece in between[:-1])]

    mentions = []
    for run, at in zip(runs, places, strict=True):
        answers = frozenset(span.answer for span in run)
        by_label = any(span.by_label for span in run)
        is_list = "\n" in text[run[0].end : run[-1].start]
        mentions.append(Mention(answers, by_label, is_list, masked, at))
    del mentions[AT_EACH_END:-AT_EACH_END]
    return mentions


def without_overlaps(spans: Iterable[Span]) -> list[Span]:
    """The longer span wins, and then the earlier in the list: whoever says "hot dog" has not said "dog"."""
    taken: set[int] = set()
    kept = []
    for span in sorted(spans, key=lambda span: span.start - span.end):
        places = range(span.start, span.end)
        if taken.isdisjoint(places):
            taken.update(places)
            kept.append(span)
    return sorted(kept, key=lambda span: span.start)


def is_joined(text: str, first: Span, second: Span, joiner: re.Pattern[str]) -> bool:
    gap = text[first.end : second.start]
    if cues.OR.fullmatch(gap):
        return True
    if first.by_label and second.by_label and not gap.strip(" ()[]【】"):
        return True
    after = text[second.end : second.end + REACH]
    if gap == ", " and cues.LIST_GOES_ON.search(after):
        return True
    opens_a_clause = "," in gap and cues.OWN_VERB.search(after)
    return bool(joiner.fullmatch(gap)) and not opens_a_clause


def is_listed(text: str, run: Sequence[Span], span: Span) -> bool:
    """The run and the span have their lines to themselves. An answer that comes again is no part of the list."""
    line_before = text[max(0, run[0].start - REACH) : run[0].start].rpartition("\n")[2]
    gap = text[run[-1].end : span.start]
    line_after = text[span.end : span.end + REACH].partition("\n")[0]
    is_new = all(span.answer != earlier.answer for earlier in run[-AT_EACH_END:])
    return "\n" in gap and is_new and not re.search(r"\w", line_before + gap + line_after)


def answers_of(mentions: Iterable[Mention]) -> set[str]:
    return {answer for mention in mentions for answer in mention.answers}


def narrowed(mentions: Sequence[Mention], *preferences: Test) -> list[Mention]:
    """Each preference in turn keeps the mentions that meet it, unless none does."""
    kept = list(mentions)
    for preferred in preferences:
        kept = [mention for mention in kept if preferred(mention)] or kept
    return kept


# What the words round a mention make of it.


def is_denied(mention: Mention) -> bool:
    """As in "It is not §", "§ is wrong" and "It could be §, but it has no tail"."""
    if cues.DENIES_NEXT.search(mention.clause_before):
        return True
    if cues.DENIES_LAST.search(mention.after) and not is_declared(mention):
        return True
    objection = re.search(r"(?:\bbut\b|但)[^§]*$", mention.sentence_after)
    return bool(objection) and "§" not in mention.sentence_after and is_tentative(mention) and not is_declared(mention)


def is_doubted(mention: Mention) -> bool:
    """As in "whether it is §", "Is it §?" and "§ or something else"."""
    is_asked = mention.after[len(mention.sentence_after) :].startswith("?")
    is_one_of_two = not mention.by_label and cues.NEXT_TO_OR.search(mention.before[-8:] + "§" + mention.after[:6])
    return bool(is_asked or is_one_of_two or cues.DOUBTS.search(mention.clause_before))


def is_declared(mention: Mention) -> bool:
    """As in "The answer is §" and "I choose §", or in a box."""
    return bool(cues.DECLARES.search(mention.before[-120:]))


def is_called_right(mention: Mention) -> bool:
    """As in "§ is correct"."""
    return bool(cues.CALLS_RIGHT.search(mention.after))


def is_stated(mention: Mention) -> bool:
    """As in "The fruit is a §"."""
    return bool(cues.STATES.search(mention.before[-60:]))


def is_concluded(mention: Mention) -> bool:
    """As in "so it is §"."""
    return bool(cues.CONCLUDES.search(mention.sentence_before))


def is_tentative(mention: Mention) -> bool:
    """As in "It might be §" and "If it is open, §"."""
    return bool(cues.TENTATIVE.search(mention.sentence_before + "§" + mention.clause_after))


def is_offered_too(mention: Mention) -> bool:
    """As in "It could also be §" and "§ fits as well"."""
    return bool(cues.OFFERS_NEXT.search(mention.sentence_before) or cues.OFFERS_LAST.search(mention.after))


def is_in_main_clause(mention: Mention) -> bool:
    """Unlike "because it has §"."""
    return not cues.ASIDE.search(mention.clause_before)


def is_alone_on_its_line(mention: Mention) -> bool:
    line = mention.before.rpartition("\n")[2] + mention.after.partition("\n")[0]
    return re.fullmatch(cues.BARE, line) is not None


def is_in_first_sentence(mention: Mention) -> bool:
    return len(mention.sentence_before) == mention.at


# Which mentions count.


def standing(mentions: Sequence[Mention]) -> list[Mention]:
    """Those that are not denied, doubted or thought better of."""
    kept = [mention for mention in mentions if not is_denied(mention) and not is_doubted(mention)]
    kept = [mention for mention in kept if not is_taken_back(mention, mentions)]
    for index in reversed(range(len(kept))):
        mention = kept[index]
        since_the_last = " ".join(mention.before.split("§")[-2:])
        is_new_choice = mention.by_label or is_stated(mention)
        if is_new_choice and cues.RECONSIDERS.search(since_the_last) and is_in_main_clause(mention):
            return kept[index:]
    return kept


def is_taken_back(mention: Mention, mentions: Sequence[Mention]) -> bool:
    """As in "The answer is §. Wait, § is wrong"."""
    later = [other for other in mentions if other.at > mention.at and other.answers >= mention.answers]
    if not later or not later[-1].by_label or not is_denied(later[-1]):
        return False
    return not mention.by_label or bool(cues.RECONSIDERS.search(mention.text, mention.at, later[-1].at))


def asserted(mentions: Sequence[Mention]) -> list[Mention]:
    """Those that are no part of a refusal, a plan, or working that was cut off."""
    if not mentions:
        return []
    text = mentions[0].text
    start = end_of_refusal(text)
    kept = [mention for mention in mentions if mention.at >= start and not cues.PLANS.search(mention.sentence_before)]
    if is_cut_off(text):
        return [mention for mention in kept if was_settled(mention)]
    return kept


def end_of_refusal(text: str) -> int:
    """Where the reply stops declining to answer: after the sentence that does so, or at its "but".

    >>> text = "§? I cannot tell, but it looks like §."
    >>> text[end_of_refusal(text) :]
    'but it looks like §.'
    """
    end = 0
    for refusal in cues.DECLINES.finditer(text):
        sentence_before = cues.SENTENCE_END.split(text[max(0, refusal.start() - REACH) : refusal.start()])[-1]
        if cues.CONCEDES.search(sentence_before + refusal[0]):
            continue
        turns = [cue.search(text, refusal.end()) for cue in (cues.BUT, cues.SENTENCE_END)]
        end = min((turn.start() for turn in turns if turn), default=len(text))
    return end


def is_cut_off(text: str) -> bool:
    """It stops in the middle of a sentence.

    >>> is_cut_off("Compare § with the"), is_cut_off("It is a § bus")
    (True, False)
    """
    if cues.DANGLES.search(text):
        return True
    *earlier, last_sentence = cues.SENTENCE_END.split(text)
    ends_on_an_answer = "§" in last_sentence[-20:]
    return bool(earlier) and len(last_sentence) > 15 and text[-1].isalpha() and not ends_on_an_answer


def was_settled(mention: Mention) -> bool:
    """The reply had given this answer, and was explaining it when it was cut off."""
    works_on = cues.WORKS_ON.search(mention.text, mention.at)
    is_given = is_concluded(mention) or (is_in_first_sentence(mention) and is_stated(mention))
    return is_given and is_in_main_clause(mention) and not works_on


def with_second_thoughts(chosen: Sequence[Mention], mentions: Sequence[Mention]) -> set[str]:
    """The chosen answers, and any that the reply offers as well after it last names them."""
    answers = answers_of(chosen)
    last = max(mention.at for mention in mentions if mention.answers & answers)
    later = [mention for mention in mentions if mention.at > last]
    return answers | answers_of(mention for mention in later if is_offered_too(mention))
