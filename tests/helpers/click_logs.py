"""Generated logs, under KuaiRand's names."""

import kuairand
import numpy as np
import pandas as pd

LOGS = "log_standard_4_08_to_4_21_pure.csv", "log_standard_4_22_to_5_08_pure.csv"


def generate(folder, rows=6000):
    """Files named as in the official download. Clicks depend on the user and the video."""
    random = np.random.default_rng(0)
    for name, key, count, fields in (
        ("user_features_pure.csv", "user_id", 400, kuairand.USER_FIELDS),
        ("video_features_basic_pure.csv", "video_id", 40, kuairand.VIDEO_FIELDS),
    ):
        columns = {field: random.choice(["1", "2,3", ""], count) for field in fields}
        pd.DataFrame({key: range(count), **columns}).to_csv(folder / name, index=False)
    user, video = (400 * random.random(rows) ** 4).astype(int), random.integers(40, size=rows)
    odds = np.exp(random.normal(size=400)[user] + 2 * random.normal(size=40)[video])
    date = np.sort(random.choice([20220410, 20220420, 20220430, 20220503, 20220506], rows))
    log = pd.DataFrame(
        {
            "user_id": user,
            "video_id": video,
            "date": date,
            "hourmin": 100 * random.integers(24, size=rows),
            "time_ms": np.arange(rows) // 3,
            "is_click": (random.random(rows) < odds / (1 + odds)).astype(int),
            "long_view": video % 2,
            "is_like": (random.random(rows) < 0.1).astype(int),
            "duration_ms": 1000 * video,
            "tab": random.choice([0, 1, 2, 4, 6, 9], rows),
        }
    )
    log[date <= 20220421].to_csv(folder / LOGS[0], index=False)
    log[date > 20220421].to_csv(folder / LOGS[1], index=False)
    return folder
