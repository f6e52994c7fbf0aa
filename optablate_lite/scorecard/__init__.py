"""The paper's claims, judged by finished runs. Nothing here needs torch.

`claims` lists them, `measures` computes the number that each is about, and `verdicts` applies the rule.
"""

from optablate_lite.scorecard.verdicts import NOT_RUN, as_text, judge, report, verdict

__all__ = ["NOT_RUN", "as_text", "judge", "report", "verdict"]
