"""The format number of checkpoints, runs and studies, and how the default recipes of older formats differ."""

from typing import Any

FORMAT = 4

# Under each format: the config keys that the next one adds or changes, with the values that train as before.
OLDER_RECIPES: dict[int, dict[str, Any]] = {
    1: {
        "model": {"added_classes": []},
        "augment": {"widen_thin": False, "closing": {"colour": 1.0, "scale": 1.0}},
        "schedule": {"flips_off": "0"},
        "data": {"split_rules": 1},
        "train": {"ema_span": 0.0, "norm_momentum": 0.1},
        "finetune": {"rate": 1.0, "keep_statistics": False, "memory": 0.0, "classes": {}},
    },
    2: {"data": {"pixel_range": "top_bits"}},
    3: {
        "model": {"activation": "silu"},
        "loss": {"classes": "bce", "weight_by_class": {}, "p2_below": 0},
        "augment": {"mosaic_pool": 0},
        "finetune": {"fit_steps": 0},
    },
}
