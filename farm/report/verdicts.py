"""The verdicts of `farm check` as a table, as Markdown and as JUnit's XML."""

import re
from collections.abc import Sequence
from xml.etree import ElementTree

from farm.report import words
from farm.verify.limits import Verdict

HEADINGS = ("Check", "Result", "Value", "Limit", "Note")


def row(verdict: Verdict) -> tuple[str, ...]:
    """A miss is in capitals, and has enough digits to differ from its limit."""
    value, limit = verdict.value, verdict.limit
    is_missed = verdict.status == "missed"
    digits = next((n for n in range(3, 9) if f"{value or 0:.{n}g}" != f"{limit or 0:.{n}g}"), 3)

    def shown(number: float) -> str:
        rounded = float(f"{number:.{digits if is_missed else 3}g}")
        return f"{rounded:.9g} {verdict.unit}".strip()

    return (
        verdict.subject,
        "MISSED" if is_missed else verdict.status,
        ("infinite" if is_missed else "-") if value is None else shown(value),
        "-" if limit is None else f"at {'least' if verdict.is_minimum else 'most'} {shown(limit)}",
        verdict.note,
    )


def sentence(verdict: Verdict) -> str:
    subject, _, value, limit, note = row(verdict)
    if verdict.status == "skipped":
        return f"{subject}: {note}"
    return f"{subject} is {value}, and must be {limit}" + f" ({note})" * bool(note)


def markdown(headline: str, verdicts: Sequence[Verdict], remarks: Sequence[str]) -> str:
    rows = [HEADINGS, *map(row, verdicts)]
    table = [f"| {' | '.join(map(_as_text, cells))} |" for cells in rows]
    table.insert(1, "| --- " * len(HEADINGS) + "|")
    parts = [f"### {_as_text(headline)}", "\n".join(table) * bool(verdicts)]
    parts.append("\n".join(f"- {_as_text(remark)}" for remark in remarks))
    return "\n\n".join(filter(None, parts)) + "\n"


def junit(suite: str, verdicts: Sequence[Verdict], remarks: Sequence[str]) -> str:
    statuses, name = [verdict.status for verdict in verdicts], _in_xml(suite)
    counts = {
        "tests": str(len(verdicts)),
        "failures": str(statuses.count("missed")),
        "errors": "0",
        "skipped": str(statuses.count("skipped")),
    }
    root = ElementTree.Element("testsuites", counts)
    tests = ElementTree.SubElement(root, "testsuite", counts, name=name)
    for verdict in verdicts:
        case = ElementTree.SubElement(tests, "testcase", classname=name, name=verdict.subject)
        tag = {"passed": "system-out", "missed": "failure", "skipped": "skipped"}[verdict.status]
        detail = ElementTree.SubElement(case, tag)
        detail.text = _in_xml(sentence(verdict))
        if verdict.status != "passed":
            detail.set("message", detail.text)
    ElementTree.SubElement(tests, "system-out").text = "\n".join(map(_in_xml, remarks))
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="unicode", xml_declaration=True) + "\n"


def _as_text(text: str) -> str:
    """A name from a pull request must make no link, image, tag or table cell."""
    return re.sub(r"[\\`*_\[\]<>|&#~$@]", r"\\\g<0>", words.printable(" ".join(text.split())))


def _in_xml(text: str) -> str:
    return "".join(each if each.isprintable() else "?" for each in text)
