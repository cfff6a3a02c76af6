"""Metrics pages with the names and labels that each program uses, and a server for such pages."""

import contextlib
import json

from tests.standins.threaded import Quiet, Threaded

VLLM = """\
vllm:num_requests_running{engine="0",model_name="m"} 2.0
vllm:num_requests_running{engine="1",model_name="m"} 3.0
vllm:kv_cache_usage_perc{engine="0",model_name="m"} 0.25
vllm:kv_cache_usage_perc{engine="1",model_name="m"} 0.75
"""
SGLANG = """\
sglang:num_running_reqs{model_name="m"} 2.0
sglang:num_queue_reqs{model_name="m"} 3.0
sglang:token_usage{model_name="m"} 0.4
"""
LLAMACPP = "llamacpp:requests_processing 2\nllamacpp:requests_deferred 1\nllamacpp:prompt_tokens_total 30\n"
TGI = "# TYPE tgi_queue_size gauge\ntgi_queue_size 7\n\n# TYPE tgi_batch_current_size gauge\ntgi_batch_current_size 2\n"
NIM = """\
num_requests_running{model_name="m"} 2.0
num_requests_waiting{model_name="m"} 1.0
gpu_cache_usage_perc{model_name="m"} 0.5
"""
ROUTER = """\
vllm:num_requests_running{server="http://engine-0:8000"} 99.0
vllm:gpu_prefix_cache_hits_total{server="http://engine-0:8000"} 10.0
vllm:gpu_prefix_cache_queries_total{server="http://engine-0:8000"} 20.0
vllm:healthy_pods_total{server="http://engine-0:8000"} 1.0
router_cpu_usage_percent 12.5
"""


def models(**entry):
    return {"data": [{"id": "m", **entry}]}


@contextlib.contextmanager
def serving(pages):
    """`pages` maps a path to text, to JSON or to an error status. The server's `asked` lists each path and its key."""

    class Handler(Quiet):
        def do_GET(self):
            server.asked.append((self.path, self.headers["Authorization"]))
            page = pages.get(self.path.partition("?")[0], 404)
            page = page(self.path) if callable(page) else page
            self.send_response(page if isinstance(page, int) else 200)
            self.end_headers()
            self.wfile.write((page if isinstance(page, str) else json.dumps(page)).encode())

    with Threaded(Handler) as server:
        server.asked = []
        yield server
