"""Detecting a response that declines to answer."""

import re

from searchtune.rewards.graders.citations import CITATION_MARKER
from searchtune.rewards.graders.tokenizer import get_terms

SOURCE_NOUN = (
    r"(?:documentation|docs?|documents?|sources?|search(?:es)?|results?|passages?|pages?|handbook|manual|context)"
)
_NOT = r"(?:\bnot|\bcannot|n['\u2019]t|\b(?:do|does|did|ca|could|is)nt|\bunable to)"
_REPORT = r"(?:cover|mention|say|contain|specif[yi]|state|include|list|answer|address|provide|describe)"
_REFUSAL = re.compile(
    # First-person statements that the answer is unknown.
    rf"\bi\b[^.,;]{{0,40}}?{_NOT} (?:\w+ ){{0,2}}?(?:know|find|answer|say|tell|determine|provide|confirm|sure|have)\b"
    r"|\bi(?: am|.?m) (?:unsure|unable)|\b(?:found|find|returned|says?|turned up) nothing\b|^\W{0,9}unknown\W*$"
    rf"|(?:\bno|{_NOT} enough|\binsufficient) (?:\w+ )?(?:information|evidence|mention|idea)\b"
    # Statements that the sources lack the answer.
    rf"|\b{SOURCE_NOUN} (?:\w+ ){{0,3}}?\w*?{_NOT} (?:\w+ )?{_REPORT}|{_NOT} (?:mentioned|documented|specified)\b"
    rf"|(?:{_NOT}|\bnothing) (?:\w+ ){{0,2}}?in (?:\w+ ){{0,3}}?{SOURCE_NOUN}\b"
    rf"|\b(?:no|none of) (?:\w+ ){{0,2}}?{SOURCE_NOUN} (?:{_REPORT}|(?:\w+ )?found|for\b|about\b)"
    r"|不知道|无法(?:回答|确定)|[わ分]かりません",
    re.IGNORECASE,
)
_REFERRAL = re.compile(r"\b(?:contact|ask|consult|check with|refer to)\b[^.;\n]*", re.IGNORECASE)
_CLAUSE_START = re.compile(
    r"(?<=[.;!?]\s)|(?<=[\n\u3002])|(?=\b(?:but|however|though|although|maybe|perhaps|probably)\b)"
)
_NAME_OR_NUMBER = re.compile(r"(?<=[a-z,] )[A-Z][a-z]+|\d+")
_APOLOGY = re.compile(r"\A\W{0,9}(?:(?:i.m |i am )?sorry|i apologi[sz]e|unfortunately)\W{1,4}(?:but )?", re.IGNORECASE)
_OPENING_END = re.compile(r"[.;!?]\s|\n|,? but ")
# A pointer extends to its citations, since it may quote several sentences, or else to the end of its sentence.
_POINTER = re.compile(
    r"(?:\b(?:closest|nearest|most relevant|(?:a|one|only) (?:\w+ )?related)\b(?! (?:\w+ ){0,2}guess)"
    rf"|\b(?:{SOURCE_NOUN}|they|it) (?:only|do|does) (?:{_REPORT}|discuss|explain|note|show|document))"
    rf"(?:[^\n]{{0,600}}?{CITATION_MARKER.pattern})?(?:(?![.!?]\s)[^\n])*+",
    re.IGNORECASE,
)
# Where a refusal, a referral or an announcement ends, and a claim may start.
_SCOPE_END = re.compile(
    r"(?:[;:(\u2014\uff0c]|,(?!\d| such as| or\b))\s?"
    r"| [-\u2013] | (?=(?:and|but|because|since|so|although|though|while|yet)\b)",
    re.IGNORECASE,
)
_ASSERTION = re.compile(r"\A(?:Let me|I will|I.ll|I should|Did you) (?:also )?(?:add|note|mention|know) that ")
_NON_CLAIM = re.compile(
    r"^\W*(?:(?:and|but|so|please|you|may|might|could|can|should|want to|wish to|try|i|recommend|suggest) )*"
    r"(?:contact|ask|consult|check(?:ing)? with|refer(?:ring)? to|reach(?:ing)? out|rephras)\w*"
    r"|\b(?:let me|let.s|i.ll|i will|(?:i|we) (?:need to|should)|i searched|i looked|(?:searching for|looking up)"
    r"|i.m (?:sorry|afraid)|i apologi[sz]e|i hope"
    r"|you(?:.re| are)? ask(?:ed|ing)|you want(?:ed)? to know|(?:the|your|good|great) question|feel free|happy to help"
    r"|(?:may|might|could) be (?:wrong|mistaken|incomplete|outdated|out of date)|not (?:\w+ )?(?:certain|sure|clear)"
    r"|unclear|unable to answer|not possible to (?:answer|provide|say|determine)|if you have \w+ (?:\w+ )?questions"
    r"|good luck|(?:it|they) do(?:es)?(?: not|n.t) (?:mention|say|specify|provide (?:\w+ )?(?:information|details)))\b",
    re.IGNORECASE,
)


def split_non_claims(sentence: str) -> tuple[str, str]:
    """Return the clauses that state facts, and those that only decline, hedge, refer, announce or ask."""
    if assertion := _ASSERTION.search(sentence):  # "Let me add that ..."
        return sentence[assertion.end() :], ""
    if sentence.endswith(("?", "\uff1f")):
        return "", sentence
    clauses: dict[bool, list[str]] = {True: [], False: []}
    for clause in _SCOPE_END.split(sentence):
        clauses[not (_REFUSAL.search(clause) or _NON_CLAIM.search(clause))].append(clause)
    return ", ".join(clauses[True]), ", ".join(clauses[False])


def remove_refusals(text: str) -> str:
    """Remove each clause that declines to answer, except for the text up to the last comma before the refusal."""
    clauses = []
    for clause in _CLAUSE_START.split(text):
        if refusal := _REFUSAL.search(clause):
            clause = clause[: clause.rfind(", ", 0, refusal.start()) + 1] + " "
        clauses.append(clause)
    return "".join(clauses)


def opens_with_refusal(text: str) -> bool:
    """Return whether the first sentence of `text`, after any apology, says that the answer is unavailable."""
    return _REFUSAL.search(_OPENING_END.split(_APOLOGY.sub("", text), maxsplit=1)[0]) is not None


def remove_pointers(text: str) -> str:
    """If `text` opens with a refusal, remove the sentences that point to the nearest thing in the sources."""
    if not opens_with_refusal(text) or not (refusal := _REFUSAL.search(text)):
        return text
    return text[: refusal.end()] + _POINTER.sub("", text[refusal.end() :])


def is_refusal(text: str, question: str = "") -> bool:
    """Return whether `text` declines to answer and contains no guess: a name or number that `question` lacks."""
    text = CITATION_MARKER.sub("", remove_pointers(text))
    claims = remove_refusals(text)
    guesses = _NAME_OR_NUMBER.findall(_REFERRAL.sub("", claims))
    return claims != text and set(get_terms(" ".join(guesses))) <= set(get_terms(question))
