"""The published lead is over the faster rival, round by round."""

import serving_tables as tables


def test_the_lead_is_over_the_faster_rival():
    rounds = {tables.OURS: [1e-3, 2e-3, 1e-3], tables.RIVALS[0]: [5e-3] * 3}
    rounds[tables.RIVALS[1]] = [3e-3, 6e-3, 9e-3]
    row = {"ranker": "M", "case": tables.MAIN, "items": 20, "rounds": rounds}
    row["seconds"] = {tables.OURS: 1e-3}
    rows = [row, row | {"case": "other"}, {"model": "a step"}]
    assert "|M|1.00ms,3.0\N{MULTIPLICATION SIGN}|" in tables.headlines(rows).replace(" ", "")
    assert "|other|3.0|" in tables.other_cases(rows).replace(" ", "")
