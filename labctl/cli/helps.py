"""What each of the spec's options is called, and what its help says."""

# By heading: each option's name, what it takes, and its help. A trailing + marks a repeatable one.
SPEC_OPTIONS = {
    "What to measure": [
        ("model+", "MODEL", "Hub id, folder, DIR@latest or GGUF; with --url, its name. Repeatable."),
        ("gpu+", "G,G", "The lab's GPUs, such as l4,a100-80; or local: this machine."),
        ("url", "URL", "Measure an OpenAI-compatible endpoint that already runs."),
        ("engine", "NAME", "triton; or vllm on the cluster and llamacpp locally, the defaults."),
        ("adapter", "PATH|ID", "A LoRA adapter to lay over the model."),
        ("trust-remote-code", "", "Let a model run the Python code that comes with it."),
        ("port", "N", "The port on this machine. [a free one]"),
        ("set+", "KEY=VALUE", "An engine setting under vLLM's name, such as max_num_seqs=8."),
        ("tool", "NAME", "builtin, genai-perf or aiperf. [genai-perf on the cluster, else builtin]"),
        ("tool-arg+", "'FLAGS'", "More flags for genai-perf or AIPerf."),
    ],
    "On the cluster": [
        ("in-cluster", "", "Send the load to --url from inside the cluster."),
        ("replicas", "N", "Engines, measured together through the router. [1]"),
        ("resources+", "KIND=N", "Each engine's cpu, memory or gpu. [from the model]"),
        ("prompts-configmap", "NAME[/KEY]", "Your prompts, from a ConfigMap in the lab's namespace."),
        ("parallel", "N", "Engines that work side by side, for each model and GPU. [up to 4]"),
        ("deadline", "TIME", "Stop the benchmark after this long. [from its size]"),
        ("budget", "AMOUNT", "Stop before its GPU nodes have cost more."),
    ],
    "The search": [
        ("time-limit", "TIME", "For size, on each GPU [90s to 600s]; for tune, in all."),
        ("space", "FILE", "The settings to try, as YAML. [the engine's usual ones]"),
        ("objective", "KIND", "cost: capacity for each GPU; capacity: for each engine. [cost]"),
        ("trials", "N", "How many settings to try. [20, or as the time or budget allows]"),
        ("trial-time", "TIME", "How long a trial sends load, if that gives a figure. [30s to 200s]"),
    ],
    "Load (one kind; each value is a point)": [
        ("rate+", "R,R", "Requests a second."),
        ("concurrency+", "C,C", "Requests kept in flight."),
        ("trace", "FILE", "Replay an Azure, Mooncake, Bailian or BurstGPT trace."),
        ("speed+", "X,X", "How much faster than recorded to replay it. [1]"),
        ("arrivals", "KIND", "Under a rate: poisson, constant or bursty. [poisson]"),
        ("burstiness", "CV", "Bursty gaps' deviation over their mean; Poisson has 1. [2]"),
    ],
    "Length of a point (by default, at least 60s and until its figures are steady)": [
        ("requests", "N", "Send this many requests."),
        ("duration", "TIME", "Send for this long, such as 30s or 5m."),
        ("max-duration", "TIME", "The cap when neither is given. [120s; more for long requests]"),
        ("warmup", "N", "Unmeasured requests before each point. [one a stream, from 4 to 64]"),
    ],
    "Requests": [
        ("input-tokens", "N", "Prompt length, chat template included. [512; 64 on a CPU]"),
        ("output-tokens", "N", "Answer length, forced. [128; 32 on a CPU]"),
        ("input-stddev", "N", "Spread of the prompt length."),
        ("output-stddev", "N", "Spread of the answer length."),
        ("prefix-tokens", "N", "How much of each prompt is a prefix that all share."),
        ("turns", "N", "Requests in each conversation. [1]"),
        ("think-time", "TIME", "The pause between an answer and the next turn."),
        ("follow-up-tokens", "N", "What the user adds in each later turn. [as much as in the first]"),
        ("prompts", "FILE", "Your prompts: JSON, chat messages, CSV, xlsx, Parquet or text."),
        ("encoding", "NAME", "The encoding of --prompts or --trace, such as euc-kr. [utf-8]"),
        ("max-input-tokens", "N", "Cut a trace's prompts to this; leave out longer --prompts."),
        ("max-output-tokens", "N", "Cut a trace's answers to this."),
        ("seed", "N", "Repeat a run's prompts and arrivals. [new each time]"),
    ],
    "Answers": [
        ("system", "TEXT", "A system prompt."),
        ("max-tokens", "N", "The longest answer. [512]"),
        ("temperature", "T", "[0: always the likeliest token]"),
        ("top-p", "P", "Sample from the likeliest tokens that together have this share."),
        ("top-k", "K", "Sample from this many of the likeliest tokens."),
    ],
    "Endpoint and client": [
        ("endpoint", "KIND", "chat or completions. [chat]"),
        ("api-key-env", "NAME", "The variable that holds the API key. [LABCTL_API_KEY]"),
        ("header+", "'NAME: VALUE'", "An extra header; ${VAR} in it is read from the environment."),
        ("body+", "KEY=VALUE", "An extra field of each request, as JSON; null removes one."),
        ("ca-cert", "FILE", "Verify HTTPS against this authority, not the system's."),
        ("metrics-url", "URL", "The engine's Prometheus page. [/metrics beside --url]"),
        ("tokenizer", "MODEL", "Hub id or folder, for a server that reports no usage."),
        ("timeout", "TIME", "Requests fail when no stream has had text for this long. [60s]"),
        ("drain", "TIME", "Requests fail this long after the last start. [600s]"),
        ("workers", "N", "Processes that send the load. [as many as it takes]"),
    ],
    "Verdict and results": [
        ("slo+", "LIMITS", "Such as ttft=500ms,tpot=50ms,e2e=10s; ttfat limits the first answer token."),
        ("percentile", "P", "The share of requests that must meet every limit. [95]"),
        ("price+", "GPU=AMOUNT", "Of one GPU for an hour, over lab.yaml's; or url=2.50 for an endpoint."),
        ("tag+", "TAG", "A label to find the run by."),
        ("results", "DIR", "The store. [LABCTL_RESULTS, else ./results]"),
    ],
}

_TRACE = ("Load", "Take the lengths from an Azure, Mooncake, Bailian or BurstGPT trace.")
# Where a study's heading and help differ.
OWN_WORDING = {
    ("size", "rate"): ("Load", "The requests a second that must be served."),
    ("size", "trace"): _TRACE,
    ("tune", "trace"): _TRACE,
    ("size", "warmup"): ("Load", "Unmeasured requests before the search. [4]"),
    ("tune", "warmup"): ("Load", "Unmeasured requests before each trial. [4]"),
    ("batch", "seed"): ("Answers", "Sent with each request, to repeat a sampling."),
    ("batch", "concurrency"): ("Load", "The most requests in flight. [as many as saturate the server]"),
    ("batch", "gpu"): ("What to ask", "One of the lab's GPUs; or local: this machine."),
    ("batch", "tag"): ("Results", "Answers under another tag are asked anew."),
    ("serve", "deadline"): ("What to serve", "Stop after this long. [1h on the cluster]"),
    ("estimate", "gpu"): ("What to estimate", "The catalog's GPUs, such as l4,a100-80; or local. [all]"),
    ("estimate", "model"): ("What to estimate", "Hub id, folder or config.json. Repeatable."),
    ("estimate", "set"): ("What to estimate", "Such as tensor_parallel_size=2 or quantization=fp8."),
    ("estimate", "concurrency"): ("Requests", "Requests in flight. [1]"),
}

OWN_HEADINGS = {
    ("serve", "What to measure"): "What to serve",
    ("serve", "Verdict and results"): "Cost",
    ("estimate", "What to measure"): "What to estimate",
    ("batch", "What to measure"): "What to ask",
    ("batch", "Verdict and results"): "Results",
    ("estimate", "Verdict and results"): "Results",
}

# What the shell completes.
WORDS = {
    "engine": ("llamacpp", "triton", "vllm"),
    "tool": ("aiperf", "builtin", "genai-perf"),
    "arrivals": ("bursty", "constant", "poisson"),
    "endpoint": ("chat", "completions"),
    "objective": ("capacity", "cost"),
}
