"""Reads a plan's blockers and warnings."""


def remarks(plan):
    return [*plan.blocker_remarks, *plan.warning_remarks]


def codes(plan):
    return [each.code for each in remarks(plan)]


def remark(plan, code):
    assert code in codes(plan), remarks(plan)
    return next(each for each in remarks(plan) if each.code == code)
