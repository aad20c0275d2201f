"""A report as JUnit XML: a suite for each scenario, and one for the verdict."""

from xml.etree.ElementTree import Element, SubElement, indent, tostring

from dd_harness.evaluation.report import CaseResult, Report
from dd_harness.evaluation.wording import mark, rate, readable, remarks

_COUNTED = {"failures": "failure", "errors": "error", "skipped": "skipped"}


def junit(report: Report) -> bytes:
    root = Element("testsuites", name=readable(report.dataset.name))
    suite = _add(root, "testsuite", name=f"{report.dataset.name} (verdict)")
    properties = _add(suite, "properties")
    frozen = {"dataset": report.dataset.hash, "configuration": report.candidate.configuration}
    for name, value in {"evaluation": report.id, **frozen, "scorers": report.scorers}.items():
        _add(properties, "property", name=name, value=value)
    verdict = _add(suite, "testcase", classname=report.dataset.name, name="evaluation passed")
    if not report.passed:
        kind = "failure" if report.state == "finished" else "error"
        _add(verdict, kind, message="; ".join(report.reasons) or report.state)
    for scenario, row in report.scenarios.items():
        suite = _add(root, "testsuite", name=scenario)
        group, score = f"{report.dataset.name}.{scenario}", row.candidate
        if report.cases is None:
            told = _add(_add(suite, "testcase", classname=group, name="score"), "system-out")
            told.text = f"{score.passed} of {score.measured} passed: {rate(score)}"
            if score.admission_only:
                told.text += f"; {score.admission_only} ended at admission"
        for case in report.cases or ():
            if case.scenario == scenario:
                _add_case(suite, group, case)
    for holder in (root, *root):
        holder.set("tests", str(len(holder.findall(".//testcase"))))
        for attribute, tag in _COUNTED.items():
            holder.set(attribute, str(len(holder.findall(f".//{tag}"))))
    indent(root)
    written: bytes = tostring(root, "utf-8", xml_declaration=True)
    return written + b"\n"


def _add_case(suite: Element, group: str, case: CaseResult) -> None:
    result = case.candidate
    seconds = f"{(result.latency_ms or 0) / 1000:.3f}"
    test = _add(suite, "testcase", classname=group, name=case.id, time=seconds)
    if result.verdict == "NOT_MEASURED":
        cause = result.admission or "the case has no expectation"
        _add(test, "skipped", message=f"NOT_MEASURED: {cause}")
    elif result.failed:
        kind = "error" if result.verdict == "ERROR" else "failure"
        why = _add(test, kind, type=mark(case), message="; ".join(remarks(case)))
        why.text = readable(f"input: {case.input}") if case.input else None
    elif result.admission:
        _add(test, "system-out").text = readable(str(result.admission))


def _add(parent: Element, tag: str, /, **attributes: str) -> Element:
    return SubElement(parent, tag, {name: readable(text) for name, text in attributes.items()})
