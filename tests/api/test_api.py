import gzip
import signal
import threading

import pytest
import urllib3

from tests.command import wait_until

TOKEN = "a-long-enough-token"


class Api:
    def __init__(self, labctl, options, max_upload=1):
        self.process = labctl.start(f"api --port 0 --max-upload {max_upload} {options}")
        self.url = self.process.stdout.readline().strip()

    def get(self, path, **options):
        return urllib3.request("GET", self.url + path, retries=False, timeout=30, **options)

    def submit(self, prompts="input\nhi\n", models="m", name="p.csv", headers=None, **fields):
        files = {"input_csv": (name, prompts), "model_list_txt": ("models.txt", models)}
        return urllib3.request(
            "POST", f"{self.url}/start-inference/", fields=files | fields, headers=headers, retries=False, timeout=30
        )

    def ended(self, job_id):
        return wait_until(
            lambda: (job := self.get(f"/status/{job_id}").json())["status"] in ("complete", "failed") and job
        )


def test_jobs_keep_to_their_own_rows(labctl, echo):
    api = Api(labctl, f"--url {echo.url}")
    first = api.submit("id;input\n01;one\n", "a\nb", name="../../evil.csv", max_tokens="2").json()
    assert (first["status"] in ("queued", "running"), api.ended(first["job_ids"][0])["status"]) == (True, "complete")
    assert api.get("/merge-results/").json()["result"]["models"][1]["cut"] == 1
    assert api.get("/download-latest").data == b"id,input,a,b\r\n01,one,on,on\r\n"
    assert api.get("/download-latest").headers["X-Job-Status"] == "complete"
    assert not list(labctl.folder.parent.rglob("evil*"))

    (second,) = api.submit("input\ntwo\n").json()["job_ids"]
    api.ended(second)
    assert (api.get("/download-latest").status, api.get("/merge-results/?job_id=..").status) == (400, 404)
    assert api.get(f"/download-latest?job_id={second}").data == b"input,m\r\ntwo,two\r\n"


def test_a_job_survives_a_kill_of_the_server(labctl, echo):
    gate = threading.Event()
    echo.reply = lambda prompt, body: prompt if prompt == "quick" or gate.wait() else None
    api = Api(labctl, f"--url {echo.url}")
    (job_id,) = api.submit("input\nquick\nslow\n").json()["job_ids"]
    wait_until(lambda: api.get("/download-latest").data == b"input,m\r\nquick,quick\r\nslow,\r\n")
    api.process.send_signal(signal.SIGKILL)
    api.process.wait()
    gate.set()
    api = Api(labctl, f"--url {echo.url}")
    assert api.ended(job_id)["status"] == "complete"
    assert sorted(echo.prompts) == ["quick", "slow", "slow"]


def test_bad_uploads_are_refused_and_leave_nothing(labctl):
    (labctl.folder / "org" / "here").mkdir(parents=True)
    api = Api(labctl, "--gpu local")
    for model in ("/etc", "org/here", "org/here:Q8", "../x", "~", "weights.gguf", "org/here@latest"):
        assert "is not a hub id" in api.submit(models=model).json()["detail"]
    assert api.submit(b"input\n\xff\n").json()["detail"].startswith("input_csv.csv is not UTF-8 text")
    assert api.submit(temperature="hot").status == 400
    assert api.get("/download-latest", headers={"Content-Length": str(2 << 20)}).status == 413
    assert [path.name for path in (labctl.folder / "results" / "api").iterdir()] == ["lock"]


def test_a_web_page_cannot_use_it(labctl, echo):
    api = Api(labctl, f"--url {echo.url}")
    assert api.submit(headers={"Origin": "https://example.org"}).status == 403
    assert api.get("/download-latest", headers={"Host": "example.org"}).status == 403


def test_a_token_is_needed_beyond_loopback_and_is_checked(labctl, echo):
    assert "LABCTL_API_TOKEN" in labctl.refusal(f"api --host 0.0.0.0 --url {echo.url}")
    labctl.environment["LABCTL_API_TOKEN"] = TOKEN
    api = Api(labctl, f"--url {echo.url}")
    assert [api.submit(headers={"Authorization": f"Bearer {token}"}).status for token in ("wrong", TOKEN)] == [401, 200]


@pytest.mark.parametrize("name", ["trust_remote_code", "Trust-Remote-Code"])
def test_it_never_trusts_a_models_code(labctl, name):
    assert "never runs a model's own code" in labctl.refusal(f"api --gpu l4 --set {name}=true")


def test_it_takes_any_format_and_lists_what_was_cut(labctl, echo):
    api = Api(labctl, f"--url {echo.url}")
    upload = gzip.compress(b'{"messages": [{"role": "user", "content": "long"}], "max_tokens": 2}')
    job = api.ended(api.submit(upload, name="chats.jsonl.gz").json()["job_ids"][0])
    assert (job["result"]["output"], api.get("/download-latest").json()["m"]) == ("answers.jsonl", "lo")
    assert b"1,long,m,length" in api.get("/download-latest?file=warnings").data
