"""Which of a spec's fields each study takes. It imports nothing, so that the commands' help can use it."""

_POINTS = ("concurrency", "speed", "arrivals", "burstiness", "requests", "duration", "max_duration")
_NOT_SEARCHED = (*_POINTS, "turns", "think_time", "follow_up_tokens", "tool_arg", "replicas")
_URL = ("url", "in_cluster", "api_key_env", "header", "ca_cert", "metrics_url")
_SAMPLING = ("system", "max_tokens", "temperature", "top_p", "top_k")
_TUNING = ("space", "objective", "trials", "trial_time")

# `confirm` is the benchmark with which `size` checks its recommendation.
_ALL_BUT = {
    "bench": (*_TUNING, *_SAMPLING, "time_limit", "parallel"),
    "size": (*_NOT_SEARCHED, *_TUNING, *_SAMPLING, "parallel"),
    "confirm": _TUNING,
    "tune": (*_NOT_SEARCHED, *_URL, *_SAMPLING, "rate"),
}
_ENGINE = (
    "model",
    "adapter",
    "trust_remote_code",
    "tokenizer",
    "gpu",
    "engine",
    "set",
    "resources",
    "deadline",
    "budget",
    "price",
)
_ONLY = {
    "estimate": ("model", "gpu", "set", "concurrency", "input_tokens", "output_tokens", "results"),
    "serve": (*_ENGINE, "port", "replicas"),
    "batch": (
        *_ENGINE,
        *_URL[:-1],
        *_SAMPLING,
        "seed",
        "concurrency",
        "parallel",
        "endpoint",
        "body",
        "timeout",
        "tag",
        "results",
    ),
}
# What labctl itself puts in the spec of a workflow, though the command has no such option.
INTERNAL = {"batch": ("prompts", "tool", "copies"), "serve": ("tool", "copies", "seed")}


def takes(study: str, field: str) -> bool:
    return field in (*_ONLY[study], "study") if study in _ONLY else field not in (*_ALL_BUT[study], "port")
