import json
import zlib

import pytest

from labctl.core.progress import Progress
from labctl.engines.token_id_apis import LlamaCppTokenApi, SglangTokenApi, VllmTokenApi
from labctl.serving.endpoint import Endpoint
from labctl.serving.server import Server
from labctl.studies.quality.client import QualityClient
from labctl.studies.quality.sample import Passage
from tests.small_models import MODEL
from tests.standins.threaded import Quiet, Threaded


def following(context):
    return zlib.crc32(bytes(context))


class Completion(Quiet):
    """llama.cpp's /completion, with the answers to a batch out of order."""

    def do_POST(self):
        prompt = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["prompt"]
        contexts = prompt if isinstance(prompt[0], list) else [prompt]
        listed = [[{"top_logprobs": [{"id": following(each), "logprob": -1}]}] for each in contexts]
        answers = [{"index": index, "completion_probabilities": each} for index, each in enumerate(listed)][::-1]
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(answers if len(answers) > 1 else answers[0]).encode())


def test_batches_give_each_position_its_own_prediction():
    passages = [Passage([number], list(range(length)), True) for number, length in enumerate([9, 0, 1, 7])]
    with Threaded(Completion) as server:
        client = QualityClient(Server(Endpoint(server.url, "m")), 4, 60, Progress())
        client.choose_api([LlamaCppTokenApi()], [0])
        found = [[int(each.token) for each in text] for text in client.predict(passages)]
    assert found == [[following(each.context(place)) for place in range(len(each.tokens))] for each in passages]


def test_every_engine_names_a_token_by_its_id():
    listed = [{"id": 7, "token": " a", "logprob": -0.5}, {"id": 9, "token": "a", "logprob": -1.5}]
    llama = {"completion_probabilities": [{"top_logprobs": listed}]}
    top = [{"token_id:7": -0.5, "token_id:9": -1.5}]
    vllm = {"choices": [{"text": " a", "token_ids": [7], "logprobs": {"top_logprobs": top}}]}
    sglang = {"output_ids": [7], "meta_info": {"output_top_logprobs": [[[-0.5, 7, None], [-1.5, 9, None]]]}}
    found = [LlamaCppTokenApi().parse(llama), VllmTokenApi().parse(vllm), SglangTokenApi().parse(sglang)]
    assert found == 3 * [("7", {"7": -0.5, "9": -1.5}, None)]


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_real_llamacpp_ranks_quantisations(labctl):
    result = labctl(f"quality --json --model {MODEL} --gpu local --vary quantization=f16,q8_0,q4_0 --tokens 500")
    f16, q8, q4 = json.loads(result.stdout)["variants"]
    assert f16["divergence"] < q8["divergence"] < q4["divergence"]
    assert q8["agreement_interval"][0] > q4["agreement_interval"][1]
