"""The spec's fields as options. They carry text only: `core.spec` does all the parsing and checking."""

import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

F = TypeVar("F", bound=Callable[..., Any])

# By heading: each option's name, what it takes, and its help. A trailing + marks a repeatable one.
SPEC_OPTIONS = {
    "What to measure": [
        ("model+", "MODEL", "Hub id, folder or GGUF file; with --url, the served name. Repeatable."),
        ("gpu+", "G,G", "The lab's GPUs, such as l4,a100-80; or local: this machine."),
        ("url", "URL", "Measure an OpenAI-compatible endpoint that already runs."),
        ("engine", "NAME", "vllm on the cluster, llamacpp locally; with --url, a label."),
        ("set+", "KEY=VALUE", "An engine setting under vLLM's name, such as max_num_seqs=8."),
        ("tool", "NAME", "builtin, genai-perf or aiperf. [genai-perf on the cluster, else builtin]"),
        ("tool-arg+", "'FLAGS'", "More flags for genai-perf or AIPerf."),
    ],
    "On the cluster": [
        ("in-cluster", "", "Send the load to --url from inside the cluster."),
        ("replicas", "N", "Engines, measured together through the router. [1]"),
        ("resources+", "KIND=N", "Each engine's cpu, memory or gpu. [from the model]"),
        ("prompts-configmap", "NAME[/KEY]", "Your prompts, from a ConfigMap in the lab's namespace."),
        ("deadline", "TIME", "Stop the benchmark after this long. [from its size]"),
        ("budget", "AMOUNT", "Stop before its GPU nodes have cost more."),
    ],
    "Load (one kind; each value is a point)": [
        ("rate+", "R,R", "Requests a second."),
        ("concurrency+", "C,C", "Requests kept in flight."),
        ("trace", "FILE", "Replay an Azure, Mooncake or BurstGPT trace."),
        ("speed+", "X,X", "How much faster than recorded to replay it. [1]"),
        ("arrivals", "KIND", "Under a rate: poisson, constant or bursty. [poisson]"),
        ("burstiness", "CV", "Bursty gaps' deviation over their mean; Poisson has 1. [2]"),
    ],
    "Length of a point (by default, until its figures are steady)": [
        ("requests", "N", "Send this many requests."),
        ("duration", "TIME", "Send for this long, such as 30s or 5m."),
        ("max-duration", "TIME", "The cap when neither is given. [120s]"),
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
        ("prompts", "FILE", "Your prompts: JSON Lines, chat messages, ShareGPT, CSV or text."),
        ("max-input-tokens", "N", "Cut a trace's prompts to this; leave out longer --prompts."),
        ("max-output-tokens", "N", "Cut a trace's answers to this."),
        ("seed", "N", "Repeat a run's prompts and arrivals. [new each time]"),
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
        ("slo+", "LIMITS", "Such as ttft=500ms,tpot=50ms,e2e=10s."),
        ("percentile", "P", "The share of requests that must meet every limit. [95]"),
        ("price+", "GPU=AMOUNT", "Of one GPU for an hour, over lab.yaml's; or url=2.50 for an endpoint."),
        ("tag+", "TAG", "A label to find the run by."),
        ("results", "DIR", "The store. [LABCTL_RESULTS, else ./results]"),
    ],
}

json_option = click.option("--json", "as_json", is_flag=True, help="Print only JSON on standard output.")
results_option = click.option("--results", metavar="DIR", help="The store. [LABCTL_RESULTS, else ./results]")
lab_option = click.option(
    "--lab",
    "lab_file",
    type=Path,
    default="lab.yaml",
    envvar="LABCTL_LAB",
    metavar="FILE",
    help="The lab's description. [LABCTL_LAB, else ./lab.yaml]",
)


def selection_options(command: F) -> F:
    """Which stored runs are meant."""
    for add in (
        results_option,
        click.option("--until", metavar="DATE", help="Only runs begun up to this day or time, in UTC."),
        click.option("--since", metavar="DATE", help="Only runs begun from this day or time, such as 2027-01-31."),
        click.option("--tag", multiple=True, help="Only runs with this tag. Repeatable."),
        click.option("--gpu", multiple=True, metavar="G,G", help="Only runs on these, such as l4, local or url."),
        click.option("--model", multiple=True, help="Only runs whose model's name holds this. Repeatable."),
        click.argument("ids", nargs=-1, metavar="[RUN]..."),
    ):
        command = add(command)
    return command


class _SpecOption(click.Option):
    def __init__(self, *names: Any, heading: str, **settings: Any) -> None:
        super().__init__(*names, **settings)
        self.heading = heading


def spec_options(command: F) -> F:
    for heading, options in reversed(SPEC_OPTIONS.items()):
        for name, metavar, text in reversed(options):
            flag = f"--{name.removesuffix('+')}"
            command = click.option(
                flag,
                cls=_SpecOption,
                heading=heading,
                multiple=name.endswith("+"),
                metavar=metavar,
                is_flag=not metavar,
                default=None,
                help=text,
            )(command)
    return command


class SpecCommand(click.Command):
    """Lists its options under their headings."""

    def format_options(self, context: click.Context, formatter: click.HelpFormatter) -> None:
        for heading, options in itertools.groupby(self.get_params(context), lambda p: getattr(p, "heading", "Other")):
            with formatter.section(heading):
                formatter.write_dl([row for option in options if (row := option.get_help_record(context))])
